/* A stand-in for libibverbs.so.1, so that the verbs path can be counted on a host with no device.
 *
 * It has reliable connections within one process, a shared receive queue, and sends, which arrive as they are posted.
 * Misuse that an adapter would punish ends the process, so that no count is of code that could not work on one.
 * Posting and polling stay out of libc, whose functions in a profile are then the caller's own. */
#include "standin_verbs.h"
#include <errno.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { OBJECTS_MAX = 256, QUEUE_MAX = 1 << 14, INLINE_MAX = 220 };

struct cq {
    struct ibv_cq public;
    bool armed;
    unsigned head, tail;
    /* Polling a send's completion frees its queue pair's places, up to `posted`. */
    struct entry { struct ibv_wc wc; unsigned posted; } entries[QUEUE_MAX];
};

struct srq {
    struct ibv_srq public;
    unsigned head, tail, capacity;
    struct receive { uint64_t id; struct ibv_sge place; } receives[QUEUE_MAX];
};

struct qp {
    struct ibv_qp public;
    struct ibv_qp_init_attr asked;
    unsigned peer, posted, freed;
};

/* It serves one queue, since ours can always grow. */
struct channel { struct ibv_comp_channel public; struct ibv_cq *cq; };

void (*standin_tap)(const char *bytes, size_t length);

/* By number and by key. Neither is zero or used twice. */
static struct qp *qps[OBJECTS_MAX];
static struct ibv_mr *mrs[OBJECTS_MAX];
static atomic_uint last_number, last_key;

static atomic_flag busy = ATOMIC_FLAG_INIT;
static void lock(void) { while (atomic_flag_test_and_set(&busy)) sched_yield(); }
static void unlock(void) { atomic_flag_clear(&busy); }

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "the stand-in requires %s\n", #condition), abort()))
#define NEW(type, ...) ({ type *new_ = malloc(sizeof *new_); REQUIRE(new_); *new_ = (type){__VA_ARGS__}; new_; })

static bool is_registered(struct ibv_sge span) {
    struct ibv_mr *mr = span.lkey < OBJECTS_MAX ? mrs[span.lkey] : NULL;
    return mr && span.addr >= (uintptr_t)mr->addr && span.addr + span.length <= (uintptr_t)mr->addr + mr->length;
}

static void complete(struct ibv_cq *public, struct ibv_wc wc, unsigned posted) {
    struct cq *cq = (struct cq *)public;
    REQUIRE(cq->tail - cq->head < (unsigned)public->cqe);
    cq->entries[cq->tail++ % QUEUE_MAX] = (struct entry){wc, posted};
    if (cq->armed) cq->armed = false, eventfd_write(public->channel->fd, 1);
}

static void deliver(struct qp *to, struct ibv_sge bytes) {
    struct srq *srq = (struct srq *)to->public.srq;
    REQUIRE(srq && srq->head != srq->tail);
    struct receive receive = srq->receives[srq->head++ % QUEUE_MAX];
    REQUIRE(is_registered(receive.place) && bytes.length <= receive.place.length);
    /* Without `volatile` the loop would become a call of memcpy. */
    volatile char *place = (char *)receive.place.addr;
    for (uint32_t i = 0; i < bytes.length; i++) place[i] = ((char *)bytes.addr)[i];
    if (standin_tap) standin_tap((char *)receive.place.addr, bytes.length);
    struct ibv_wc wc = {.wr_id = receive.id, .opcode = IBV_WC_RECV, .byte_len = bytes.length, .qp_num = to->public.qp_num};
    complete(to->public.recv_cq, wc, 0);
}

static int standin_post_send(struct ibv_qp *public, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct qp *qp = (struct qp *)public;
    lock();
    for (; wr; wr = wr->next) {
        REQUIRE(public->state == IBV_QPS_RTS && wr->opcode == IBV_WR_SEND && wr->num_sge == 1);
        REQUIRE(++qp->posted - qp->freed <= qp->asked.cap.max_send_wr);
        if (wr->send_flags & IBV_SEND_INLINE) REQUIRE(wr->sg_list->length <= qp->asked.cap.max_inline_data);
        else REQUIRE(is_registered(*wr->sg_list));
        struct qp *peer = qps[qp->peer];
        struct ibv_wc wc = {.wr_id = wr->wr_id, .opcode = IBV_WC_SEND, .qp_num = public->qp_num};
        if (peer && (peer->public.state == IBV_QPS_RTR || peer->public.state == IBV_QPS_RTS)) deliver(peer, *wr->sg_list);
        else wc.status = IBV_WC_RETRY_EXC_ERR;
        if (wc.status || wr->send_flags & IBV_SEND_SIGNALED || qp->asked.sq_sig_all) complete(public->send_cq, wc, qp->posted);
    }
    return unlock(), 0;
}

static int standin_post_srq_recv(struct ibv_srq *public, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    struct srq *srq = (struct srq *)public;
    lock();
    for (; wr; wr = wr->next) {
        REQUIRE(wr->num_sge == 1 && srq->tail - srq->head < srq->capacity);
        srq->receives[srq->tail++ % QUEUE_MAX] = (struct receive){wr->wr_id, *wr->sg_list};
    }
    return unlock(), 0;
}

static int standin_poll_cq(struct ibv_cq *public, int most, struct ibv_wc *out) {
    struct cq *cq = (struct cq *)public;
    int count = 0;
    lock();
    while (count < most && cq->head != cq->tail) {
        struct entry *entry = &cq->entries[cq->head++ % QUEUE_MAX];
        if (entry->wc.opcode == IBV_WC_SEND && qps[entry->wc.qp_num]) qps[entry->wc.qp_num]->freed = entry->posted;
        out[count++] = entry->wc;
    }
    return unlock(), count;
}

static int standin_req_notify_cq(struct ibv_cq *public, int solicited_only) {
    return lock(), ((struct cq *)public)->armed = true, unlock(), 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device device = {.name = "standin0"}, *list[] = {&device, NULL};
    if (count) *count = 1;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context_ops ops = {.post_send = standin_post_send, .post_srq_recv = standin_post_srq_recv,
                                  .poll_cq = standin_poll_cq, .req_notify_cq = standin_req_notify_cq};
    return NEW(struct ibv_context, .device = device, .ops = ops, .async_fd = eventfd(0, EFD_CLOEXEC));
}

int ibv_close_device(struct ibv_context *context) { return close(context->async_fd), free(context), 0; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){.max_qp = OBJECTS_MAX - 1, .max_qp_wr = QUEUE_MAX, .max_sge = 1, .max_cqe = QUEUE_MAX,
                                     .max_srq = OBJECTS_MAX, .max_srq_wr = QUEUE_MAX, .max_srq_sge = 1, .phys_port_cnt = 1};
    return 0;
}

/* The exported function fills only the fields of an older structure, which end at `link_layer`. */
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    struct ibv_port_attr attr = {.state = IBV_PORT_ACTIVE, .active_mtu = IBV_MTU_4096, .max_msg_sz = 1 << 30, .lid = 1,
                                 .pkey_tbl_len = 1, .link_layer = IBV_LINK_LAYER_INFINIBAND};
    return memcpy(out, &attr, offsetof(struct ibv_port_attr, link_layer) + sizeof attr.link_layer), 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) { return *key = 0xffff, 0; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) { return errno = EAGAIN, -1; }
void ibv_ack_async_event(struct ibv_async_event *event) {}
const char *ibv_event_type_str(enum ibv_event_type event) { return "an event"; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return status ? "its peer is not connected" : "success"; }

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd, .context = context); }
int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access) {
    unsigned key = ++last_key;
    REQUIRE(key < OBJECTS_MAX);
    return mrs[key] = NEW(struct ibv_mr, .context = pd->context, .pd = pd, .addr = start, .length = length, .lkey = key);
}

int ibv_dereg_mr(struct ibv_mr *mr) { return lock(), mrs[mr->lkey] = NULL, unlock(), free(mr), 0; }

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    return &NEW(struct channel, .public = {.context = context, .fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)})->public;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd), free(channel), 0; }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *own, struct ibv_comp_channel *public, int vector) {
    struct channel *channel = (struct channel *)public;
    struct cq *cq = calloc(1, sizeof *cq);
    REQUIRE(cq && entries <= QUEUE_MAX && channel && !channel->cq);
    cq->public = (struct ibv_cq){.context = context, .channel = public, .cq_context = own, .cqe = entries};
    return channel->cq = &cq->public;
}

int ibv_resize_cq(struct ibv_cq *cq, int entries) {
    REQUIRE(entries <= QUEUE_MAX);
    return lock(), cq->cqe = entries, unlock(), 0;
}

int ibv_destroy_cq(struct ibv_cq *cq) { return ((struct channel *)cq->channel)->cq = NULL, free(cq), 0; }

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **own) {
    if (eventfd_read(channel->fd, &(eventfd_t){0}) || !(*cq = ((struct channel *)channel)->cq)) return -1;
    return *own = (*cq)->cq_context, 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *asked) {
    struct srq *srq = calloc(1, sizeof *srq);
    REQUIRE(srq && asked->attr.max_wr <= QUEUE_MAX);
    srq->public = (struct ibv_srq){.context = pd->context, .pd = pd}, srq->capacity = asked->attr.max_wr;
    return &srq->public;
}

int ibv_destroy_srq(struct ibv_srq *srq) { return free(srq), 0; }

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *asked) {
    if (asked->qp_type != IBV_QPT_RC || asked->cap.max_inline_data > INLINE_MAX) return errno = EINVAL, NULL;
    struct ibv_qp public = {.context = pd->context, .pd = pd, .send_cq = asked->send_cq, .recv_cq = asked->recv_cq,
                            .srq = asked->srq, .qp_num = ++last_number, .qp_type = IBV_QPT_RC};
    REQUIRE(public.qp_num < OBJECTS_MAX);
    return &(qps[public.qp_num] = NEW(struct qp, .public = public, .asked = *asked))->public;
}

int ibv_modify_qp(struct ibv_qp *public, struct ibv_qp_attr *attr, int mask) {
    lock();
    if (mask & IBV_QP_DEST_QPN) REQUIRE((((struct qp *)public)->peer = attr->dest_qp_num) < OBJECTS_MAX);
    if (mask & IBV_QP_STATE) public->state = attr->qp_state;
    return unlock(), 0;
}

int ibv_query_qp(struct ibv_qp *public, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *asked) {
    *asked = ((struct qp *)public)->asked;
    *attr = (struct ibv_qp_attr){.qp_state = public->state, .cur_qp_state = public->state, .cap = asked->cap};
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) { return lock(), qps[qp->qp_num] = NULL, unlock(), free(qp), 0; }
