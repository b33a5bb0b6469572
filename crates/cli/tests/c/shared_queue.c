/* Many endpoints behind one queue, counter or receive context. */
#include "harness.h"
#include <poll.h>
#include <pthread.h>

enum { CROWD = 24 };

struct member {
    struct fid_ep *ep;
    char name[FI_NAME_MAX];
    /* In its own node's address vector. */
    fi_addr_t addr;
    int served;
};
static struct member crowd[CROWD];

static struct node *open_crowd(struct setup setup) {
    struct node *node = open_node(setup);
    for (struct member *it = crowd; it < crowd + CROWD; it++) it->ep = add_endpoint(node, it->name), it->addr = insert(node, it->name);
    return node;
}

static void close_crowd(struct node *node) {
    for (int i = 0; i < CROWD; i++) MUST(fi_close(&crowd[i].ep->fid));
    close_node(node);
}

/* Makes progress and takes no entry, until the counter shows that so many are waiting. */
static void await_count(struct fid_cntr *counter, uint64_t count) {
    for (double limit = now() + patience; fi_cntr_read(counter) + fi_cntr_readerr(counter) < count; CHECK(now() < limit)) {}
}

SCENARIO(endpoints_on_one_queue_are_read_in_turn) {
    enum { EACH = 40, ROUNDS = 10 };
    struct node *me = open_crowd((struct setup){.counters = true});
    for (struct member *it = crowd; it < crowd + CROWD; it++) {
        struct node *own = as_node(me, it->ep);
        warm_between(own, it->addr, own, it->addr);
    }
    /* The last few have only errors, which the entries of the others must not hide. */
    for (struct member *it = crowd; it < crowd + CROWD; it++)
        for (int i = 0; i < EACH; i++) {
            MUST(fi_trecv(it->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, it));
            if (it < crowd + CROWD - 4) MUST(fi_tinject(it->ep, NULL, 0, it->addr, 0));
            else MUST(fi_cancel(&it->ep->fid, it));
        }
    await_count(me->remote, CROWD * EACH);
    for (int i = 0; i < CROWD * ROUNDS; i++) {
        struct fi_cq_err_entry entry = {0};
        long count = fi_cq_read(me->cq, &entry, 1);
        EXPECT(count == -FI_EAVAIL ? fi_cq_readerr(me->cq, &entry, 0) : count, 1);
        ((struct member *)entry.op_context)->served++;
    }
    for (int i = 0; i < CROWD; i++) EXPECT(crowd[i].served, ROUNDS);
    close_crowd(me);
}

SCENARIO(endpoints_take_shared_receives_in_turn) {
    enum { EACH = 8, ROUNDS = 3 };
    struct node *me = open_crowd((struct setup){.shared_receives = true});
    fi_addr_t self = insert(me, me->name);
    for (int i = 0; i < CROWD; i++) warm_between(me, crowd[i].addr, as_node(me, crowd[i].ep), self);
    for (int i = 0; i < CROWD; i++) {
        struct op op = {0};
        for (int sent = 0; sent < EACH; sent++) POST(me, fi_tinject(me->ep, &i, sizeof i, crowd[i].addr, 1));
        /* Once this has come, so have those before it. */
        POST(me, fi_tinject(me->ep, NULL, 0, crowd[i].addr, 2));
        MUST(fi_trecv(me->srx, NULL, 0, NULL, FI_ADDR_UNSPEC, 2, 0, &op));
        MUST(await(me, &op));
    }
    for (int i = 0, whose; i < CROWD * ROUNDS; i++) {
        struct op op = {0};
        MUST(fi_trecv(me->srx, &whose, sizeof whose, NULL, FI_ADDR_UNSPEC, 1, 0, &op));
        MUST(await(me, &op));
        crowd[whose].served++;
    }
    for (int i = 0; i < CROWD; i++) EXPECT(crowd[i].served, ROUNDS);
    close_crowd(me);
}

enum way { POLLING, SREAD, DESCRIPTOR, COUNTER, WAYS };

/* Long enough for idle endpoints to be parked. */
static void poll_in_vain(struct node *me) {
    for (int i = 0; i < 1100; i++) EXPECT(pump(me), 0), fi_cntr_read(me->remote);
}

static void *next_context(struct node *me, enum way way, uint64_t count) {
    struct fi_cq_err_entry entry = {0};
    struct pollfd descriptor = {.events = POLLIN};
    long read;
    MUST(fi_control(&me->cq->fid, FI_GETWAIT, &descriptor.fd));
    if (way == COUNTER) MUST(fi_cntr_wait(me->remote, count, patience * 1000));
    for (double limit = now() + patience;; CHECK(now() < limit)) {
        if (way == DESCRIPTOR && !fi_trywait(me->fabric, (struct fid *[]){&me->cq->fid}, 1)) EXPECT(poll(&descriptor, 1, patience * 1000), 1);
        read = way == SREAD ? fi_cq_sread(me->cq, &entry, 1, NULL, patience * 1000) : fi_cq_read(me->cq, &entry, 1);
        if (read != -FI_EAGAIN) break;
    }
    EXPECT(read == -FI_EAVAIL ? fi_cq_readerr(me->cq, &entry, 0) : read, 1);
    return entry.op_context;
}

static void send_to_whom_told(struct node *me, struct peer *parent) {
    char name[FI_NAME_MAX], *bytes = pages(LARGE);
    for (int i = 0; i < CROWD; i++) get(me, parent, name, sizeof name), warm_to(me, parent, name);
    for (int i = 0; i < WAYS * CROWD; i++) {
        get(me, parent, name, sizeof name);
        usleep(i % 3 * 200);
        send_now(me, insert(me, name), bytes, i % 5 ? 8 : LARGE, 0);
    }
    hear(me, parent);
}

static void *cancel_later(void *member) {
    usleep(500);
    MUST(fi_cancel(&((struct member *)member)->ep->fid, member));
    return NULL;
}

SCENARIO(an_idle_endpoint_among_many_misses_nothing) {
    struct node *me = open_crowd((struct setup){.wait = FI_WAIT_FD, .counters = true});
    struct peer peer = start(me, send_to_whom_told, COLD);
    char *bytes = pages(LARGE);
    for (struct member *it = crowd; it < crowd + CROWD; it++) put(&peer, it->name, sizeof it->name), warm(as_node(me, it->ep), &peer);
    for (int i = 0; i < WAYS * CROWD; i++) {
        struct member *it = &crowd[i % CROWD];
        enum way way = i / CROWD;
        pthread_t thread;
        MUST(fi_trecv(it->ep, bytes, LARGE, NULL, FI_ADDR_UNSPEC, 0, 0, it));
        poll_in_vain(me);
        put(&peer, it->name, sizeof it->name);
        CHECK(next_context(me, way, i + 1) == it);

        /* No descriptor tells of this ending. */
        MUST(fi_trecv(it->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, it));
        poll_in_vain(me);
        MUST(pthread_create(&thread, NULL, cancel_later, it));
        CHECK(next_context(me, way == COUNTER ? POLLING : way, 0) == it);
        MUST(pthread_join(thread, NULL));
    }
    tell(&peer), finish(me, &peer), close_crowd(me);
}

/* For a count of instructions: QUEUE_ENDPOINTS idle endpoints, and a fixed number of reads. */
__attribute__((noinline)) void read_an_empty_queue(struct node *me) {
    for (int i = 0; i < 5000; i++) EXPECT(pump(me), 0);
}

SCENARIO(idle_endpoints_leave_their_queue_empty) {
    int count = atoi(getenv("QUEUE_ENDPOINTS") ?: "20");
    limit_descriptors(100000);
    struct node *me = open_node((struct setup){0});
    for (int i = 1; i < count; i++) add_endpoint(me, (char[FI_NAME_MAX]){0});
    for (int i = 0; i < 10; i++) EXPECT(pump(me), 0);
    read_an_empty_queue(me);
}
