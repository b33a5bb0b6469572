/* Calls that move no data. */
#include "differential.h"

/* Newer than the oldest headers that this builds with. */
#ifndef FI_FIREWALL_ADDR
#define FI_FIREWALL_ADDR (1ull << 42)
#endif

/* These addresses are never sent to. */
static struct sockaddr_in loopback(uint16_t port) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static void look_up(struct fid_av *av, fi_addr_t index) {
    struct sockaddr_in found[2] = {0};
    char text[64] = {0};
    size_t length = ONE_OF(0, 4, sizeof *found, sizeof found), room = ONE_OF(1, 10, sizeof text);
    step("fi_av_lookup into %zu bytes, and fi_av_straddr into %zu", length, room);
    result_code("fi_av_lookup", "code", fi_av_lookup(av, index, found, &length));
    result("fi_av_lookup", "address", "%zu bytes, %lx", length, checksum(found, sizeof found));
    MUST(fi_av_lookup(av, index, found, &(size_t){sizeof found}));
    result("fi_av_straddr", "returns the buffer", "%d", fi_av_straddr(av, found, text, &room) == text);
    result("fi_av_straddr", "text", "%zu bytes, %s", room, text);
}

static void use_address_vector(struct node *node) {
    enum { HELD_MAX = 32 };
    struct fi_av_attr attr = {.type = ONE_OF(FI_AV_UNSPEC, FI_AV_MAP, FI_AV_TABLE)};
    struct fid_av *av;
    fi_addr_t held[HELD_MAX + 3];
    size_t count = 0;
    bool removed = false;
    attr.count = ONE_OF(0, 1, 100);
    MUST(fi_av_open(node->domain, &attr, &av, NULL));
    for (size_t actions = draw(16); actions && count < HELD_MAX; actions--) {
        uint64_t action = draw(count ? 5 : 2);
        size_t added = 0;
        if (action == 0) {
            struct sockaddr_in names[3];
            int errors[COUNT(names)] = {0};
            uint64_t flags = ONE_OF(0, FI_MORE, FI_SYNC_ERR);
            added = 1 + draw(COUNT(names));
            for (size_t i = 0; i < added; i++) names[i] = loopback(1 + draw(12));
            step("fi_av_insert of %zu from port %d with %#lx", added, ntohs(names->sin_port), flags);
            result_code("fi_av_insert", "code", fi_av_insert(av, names, added, held + count, flags, flags & FI_SYNC_ERR ? errors : NULL));
            result("fi_av_insert", "errors", "%d %d %d", errors[0], errors[1], errors[2]);
        } else if (action == 1) {
            char port[8];
            sprintf(port, "%lu", 1 + draw(12)), added = 1 + draw(3);
            step("inserting %zu by name from port %s", added, port);
            if (added == 1) result_code("fi_av_insertsvc", "code", fi_av_insertsvc(av, "127.0.0.1", port, held + count, 0, NULL));
            else result_code("fi_av_insertsym", "code", fi_av_insertsym(av, "127.0.0.1", 1, port, added, held + count, 0, NULL));
        } else if (action == 2) {
            size_t index = draw(count);
            step("fi_av_remove of %ld", held[index]);
            result_code("fi_av_remove", "code", fi_av_remove(av, &held[index], 1, 0));
            held[index] = held[--count], removed = true;
        } else {
            look_up(av, held[draw(count)]);
        }
        for (; added; added--) result(removed ? "insertion after a removal" : "insertion", "index", "%ld", held[count++]);
    }
    MUST(fi_close(&av->fid));
}

static void use_options(struct node *node) {
    size_t value = draw_size(SIZE_MAX), got = 0, length = ONE_OF(1, sizeof got, sizeof got);
    struct fid *ep = &node->ep->fid;
    const char *topic = connected ? "FI_OPT_CM_DATA_SIZE" : "FI_OPT_MIN_MULTI_RECV";
    step("an option, into %zu bytes", length);
    if (!connected) result_code(topic, "fi_setopt", fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, sizeof value));
    int code = fi_getopt(ep, FI_OPT_ENDPOINT, connected ? FI_OPT_CM_DATA_SIZE : FI_OPT_MIN_MULTI_RECV, &got, &length);
    result_code(topic, "fi_getopt", code), result(topic, "value", "%zu in %zu bytes", code ? 0 : got, length);
    result_code("FI_OPT_BUFFERED_LIMIT", "fi_getopt", fi_getopt(ep, FI_OPT_ENDPOINT, FI_OPT_BUFFERED_LIMIT, &got, &(size_t){sizeof got}));
    result_code("FI_OPT_BUFFERED_LIMIT", "fi_setopt", fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_BUFFERED_LIMIT, &value, sizeof value));

    struct sockaddr_in name[2];
    length = ONE_OF(0, 4, sizeof *name, sizeof name);
    step("fi_getname into %zu bytes", length);
    result_code("fi_getname", "code", fi_getname(ep, length ? name : NULL, &length));
    result("fi_getname", "length", "%zu", length);
}

static void use_counter(struct node *node) {
    struct fid_cntr *counter;
    MUST(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = ONE_OF(FI_WAIT_UNSPEC, FI_WAIT_FD)}, &counter, NULL));
    for (size_t actions = draw(8); actions; actions--) {
        static int (*const calls[])(struct fid_cntr *, uint64_t) = {fi_cntr_add, fi_cntr_set, fi_cntr_adderr, fi_cntr_seterr};
        uint64_t call = draw(COUNT(calls)), value = ONE_OF(0, 1, 5, 1ull << 40), threshold = draw(8);
        step("counter call %lu with %lu, and a wait for %lu", call, value, threshold);
        result_code("counter", "code", calls[call](counter, value));
        result("counter", "values", "%lu %lu", fi_cntr_read(counter), fi_cntr_readerr(counter));
        result_code("counter", "fi_cntr_wait", fi_cntr_wait(counter, threshold, 0));
    }
    MUST(fi_close(&counter->fid));
}

static void use_empty_queue(struct node *node) {
    struct fi_cq_attr attr = {.wait_obj = ONE_OF(FI_WAIT_UNSPEC, FI_WAIT_FD)};
    struct fi_cq_err_entry entry = {0};
    struct fid_cq *cq;
    attr.format = ONE_OF(FI_CQ_FORMAT_UNSPEC, FI_CQ_FORMAT_MSG);
    step("an empty queue that waits by %d", attr.wait_obj);
    MUST(fi_cq_open(node->domain, &attr, &cq, NULL));
    result_code("empty queue", "fi_cq_read", fi_cq_read(cq, &entry, 1));
    result_code("empty queue", "fi_cq_read of none", fi_cq_read(cq, NULL, 0));
    result_code("empty queue", "fi_cq_readerr", fi_cq_readerr(cq, &entry, 0));
    result_code("empty queue", "fi_cq_sread", fi_cq_sread(cq, &entry, 1, NULL, 1));
    if (attr.wait_obj == FI_WAIT_FD) result_code("empty queue", "FI_GETWAIT", fi_control(&cq->fid, FI_GETWAIT, &(int){0}));
    result_code("empty queue", "fi_cq_signal", fi_cq_signal(cq));
    result_code("empty queue", "fi_cq_sread after a signal", fi_cq_sread(cq, &entry, 1, NULL, 1));
    MUST(fi_close(&cq->fid));
    result_code("fi_cancel of nothing", "code", fi_cancel(&node->receives->fid, &entry));
}

static void use_regions(struct node *node) {
    static char bytes[64];
    struct fid_mr *regions[2];
    int codes[2];
    for (size_t i = 0; i < COUNT(regions); i++) {
        uint64_t access = ONE_OF(FI_SEND | FI_RECV, FI_READ | FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE), key = draw(2);
        size_t length = ONE_OF(0, 1, sizeof bytes);
        step("fi_mr_reg of %zu bytes for %s with the key %lu", length, flag_names(access), key);
        codes[i] = fi_mr_reg(node->domain, bytes, length, access, 0, key, 0, &regions[i], bytes);
        result_code("fi_mr_reg", "code", codes[i]);
        if (!codes[i]) result("fi_mr_reg", "keeps its context", "%d", regions[i]->fid.context == bytes);
    }
    for (size_t i = 0; i < COUNT(regions); i++)
        if (!codes[i]) MUST(fi_close(&regions[i]->fid));
}

static void use_event_queue(struct node *node) {
    struct fi_eq_entry written = {.context = node, .data = draw(UINT64_MAX)}, entry = {0};
    struct fid_eq *eq;
    uint32_t kind = 0;
    step("an event queue that the program writes to");
    MUST(fi_eq_open(node->fabric, &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = ONE_OF(FI_WAIT_UNSPEC, FI_WAIT_FD)}, &eq, NULL));
    for (size_t actions = draw(8); actions; actions--) {
        uint64_t action = draw(5), flags = ONE_OF(0, FI_PEEK);
        if (action < 2) written.data++, result_code("event queue", "fi_eq_write", fi_eq_write(eq, FI_NOTIFY, &written, sizeof written, 0));
        if (action == 2) result_code("event queue", "fi_eq_read", fi_eq_read(eq, &kind, &entry, sizeof entry, flags));
        if (action == 3) result_code("event queue", "fi_eq_sread", fi_eq_sread(eq, &kind, &entry, sizeof entry, 1, flags));
        if (action == 4) result_code("event queue", "fi_eq_readerr", fi_eq_readerr(eq, &(struct fi_eq_err_entry){0}, 0));
        result("event queue", "last read", "%u %lx", kind, entry.data);
    }
    MUST(fi_close(&eq->fid));
}

/* Closes an object that has opened. */
#define TRY_OPENING(topic, type, call) ({ \
        struct type *object; \
        int code = (call); \
        result_code(topic, "code", code); \
        if (!code) MUST(fi_close(&object->fid)); \
    })

static void open_optional_objects(struct node *node) {
    static char bytes[8];
    struct fid_domain *domain = node->domain;
    step("optional objects");
    TRY_OPENING("queue with FI_WAIT_YIELD", fid_cq, fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_YIELD}, &object, NULL));
    TRY_OPENING("queue with FI_WAIT_POLLFD", fid_cq, fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_POLLFD}, &object, NULL));
    TRY_OPENING("queue with FI_WAIT_MUTEX_COND", fid_cq, fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_MUTEX_COND}, &object, NULL));
    TRY_OPENING("queue with FI_AFFINITY", fid_cq, fi_cq_open(domain, &(struct fi_cq_attr){.flags = FI_AFFINITY}, &object, NULL));
    TRY_OPENING("counter with FI_WAIT_YIELD", fid_cntr, fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_YIELD}, &object, NULL));
    TRY_OPENING("event queue with FI_AFFINITY", fid_eq, fi_eq_open(node->fabric, &(struct fi_eq_attr){.flags = FI_AFFINITY}, &object, NULL));
    TRY_OPENING("wait set", fid_wait, fi_wait_open(node->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_UNSPEC}, &object));
    TRY_OPENING("poll set", fid_poll, fi_poll_open(domain, &(struct fi_poll_attr){0}, &object));
    TRY_OPENING("shared transmit context", fid_stx, fi_stx_context(domain, info->tx_attr, &object, NULL));
    TRY_OPENING("scalable endpoint", fid_ep, fi_scalable_ep(domain, info, &object, NULL));
    TRY_OPENING("alias", fid_ep, fi_ep_alias(node->ep, &object, FI_TRANSMIT | FI_COMPLETION));
    TRY_OPENING("region with FI_RMA_PMEM", fid_mr, fi_mr_reg(domain, bytes, sizeof bytes, FI_SEND, 0, 0, FI_RMA_PMEM, &object, NULL));
    if (connected) return;
    TRY_OPENING("vector with FI_SYMMETRIC", fid_av, fi_av_open(domain, &(struct fi_av_attr){.flags = FI_SYMMETRIC}, &object, NULL));
    TRY_OPENING("vector with rx_ctx_bits", fid_av, fi_av_open(domain, &(struct fi_av_attr){.rx_ctx_bits = 2}, &object, NULL));
    TRY_OPENING("vector with ep_per_node", fid_av, fi_av_open(domain, &(struct fi_av_attr){.count = 4, .ep_per_node = 2}, &object, NULL));
}

void control_round(void) {
    struct node *node = &nodes[draw(node_count)];
    if (!connected) use_address_vector(node);
    use_options(node), use_counter(node), use_empty_queue(node), use_event_queue(node);
    if (caps & FI_RMA) use_regions(node);
}

static void write_unusually(struct node *node, struct node *peer) {
    static char bytes[2];
    static struct op remote;
    struct fid_mr *mr;
    MUST(fi_mr_reg(peer->domain, bytes, sizeof bytes, FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL));
    uint64_t base = info->domain_attr->mr_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) ? (uintptr_t)bytes : 0;
    struct fi_rma_iov halves[2] = {{base, 1, fi_mr_key(mr)}, {base + 1, 1, fi_mr_key(mr)}};
    const struct { const char *topic; size_t local, remote; uint64_t flags; } writes[] = {
        {"write of data alone", 0, 0, FI_REMOTE_CQ_DATA},
        {"write to two segments", 1, 2, 0},
    };
    remote.node = peer, catch_remote_entries(&remote);
    for (size_t i = 0; i < COUNT(writes); i++) {
        struct op op = {.node = node, .entries_due = 1};
        struct iovec source = {"ab", 2};
        struct fi_msg_rma message = {&source, NULL, writes[i].local, address_of(peer, node), halves, writes[i].remote, &op, 7};
        long code;
        UNTIL((code = fi_writemsg(node->ep, &message, writes[i].flags | FI_COMPLETION)) != -FI_EAGAIN);
        result_code(writes[i].topic, "code", code);
        if (!code) await(&op);
    }
    flush(node, peer);
    MUST(fi_close(&mr->fid));
}

void last_round(void) {
    struct node *node = &nodes[draw(node_count)], *peer = draw_peer(node);
    open_optional_objects(node);
    step("calls that not every library takes");
    if (caps & FI_RMA) {
        struct fid_mr *mr;
        write_unusually(node, peer);
        int code = fi_mr_reg(node->domain, NULL, SIZE_MAX, FI_REMOTE_READ, 0, 0, 0, &mr, NULL);
        result_code("region of the whole address space", "code", code);
        if (!code) MUST(fi_close(&mr->fid));
    }
    if (!connected) {
        struct sockaddr_in name = loopback(1);
        result_code("FI_FIREWALL_ADDR", "code", fi_av_insert(node->av, &name, 1, &(fi_addr_t){0}, FI_FIREWALL_ADDR, NULL));
    }
    if (!node->counters[0]) {
        MUST(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_NONE}, &node->counters[0], NULL));
        result_code("counter bound after fi_enable", "code", fi_ep_bind(node->ep, &node->counters[0]->fid, FI_SEND));
    }
}
