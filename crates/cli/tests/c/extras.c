/* The smaller parts of the API: shared receives, datagrams, names, region counters and the log. */
#include "harness.h"
#include <rdma/fi_ext.h>

enum { SHARERS = 3 };

static void send_to_sharers(struct node *me, struct peer *parent) {
    char names[SHARERS][FI_NAME_MAX];
    get(NULL, parent, names, sizeof names);
    for (int i = 0; i < SHARERS; i++) warm_to(me, parent, names[i]);
    for (struct { int to, tag; size_t size; } order; get(me, parent, &order, sizeof order), order.to >= 0;)
        MUST(fi_tsend(me->ep, patterned(order.size, order.tag), order.size, NULL, insert(me, names[order.to]), order.tag, NULL));
}

static void order(struct peer *peer, int to, int tag, size_t size) {
    struct { int to, tag; size_t size; } order = {to, tag, size};
    put(peer, &order, sizeof order);
}

static int peek(struct node *me, uint64_t tag, uint64_t flags, struct op *op) {
    *op = (struct op){0};
    MUST(fi_trecvmsg(me->srx, &(struct fi_msg_tagged){.tag = tag, .context = op}, FI_PEEK | flags));
    return await(me, op);
}

SCENARIO(endpoints_share_their_receives) {
    struct node *me = open_node((struct setup){.shared_receives = true});
    struct peer peer = start(me, send_to_sharers, COLD);
    char names[SHARERS][FI_NAME_MAX];
    struct fid_ep *eps[SHARERS];
    for (int i = 0; i < SHARERS; i++) eps[i] = add_endpoint(me, names[i]);
    put(&peer, names, sizeof names);
    for (int i = 0; i < SHARERS; i++) warm(as_node(me, eps[i]), &peer);
    EXPECT(fi_trecv(eps[0], NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, NULL), -FI_EOPBADSTATE);
    EXPECT(fi_getname(&me->srx->fid, names, &(size_t){0}), -FI_ENOSYS);
    EXPECT(fi_close(&me->srx->fid), -FI_EBUSY);

    /* Posted first: the oldest receive goes to whichever endpoint has a message. */
    const size_t sizes[] = {8, 20 * KIB, LARGE};
    struct op ops[9] = {0}, op;
    char *in = pages(COUNT(ops) * LARGE);
    for (size_t i = 0; i < COUNT(ops); i++) MUST(fi_trecv(me->srx, in + i * LARGE, LARGE, NULL, FI_ADDR_UNSPEC, 0, ~0ull, &ops[i]));
    for (size_t i = 0; i < COUNT(ops); i++) {
        order(&peer, i % SHARERS, i, sizes[i / SHARERS]);
        CHECK(!await(me, &ops[i]) && ops[i].entry.tag == i && has_pattern(in + i * LARGE, sizes[i / SHARERS], i));
    }
    /* Arrived first, and taken in the other order. */
    for (int i = 0; i < SHARERS; i++) {
        order(&peer, i, 20 + i, sizes[i]);
        UNTIL(me, !peek(me, 20 + i, 0, &op));
    }
    MUST(peek(me, 22, FI_CLAIM, &op)), op.endings = 0;
    MUST(fi_trecvmsg(me->srx, &(struct fi_msg_tagged){&(struct iovec){in, LARGE}, .iov_count = 1, .context = &op}, FI_CLAIM));
    CHECK(!await(me, &op) && has_pattern(in, LARGE, 22));
    for (int i = 1; i >= 0; i--) {
        op.endings = 0, MUST(fi_trecv(me->srx, in, LARGE, NULL, FI_ADDR_UNSPEC, 20 + i, 0, &op));
        CHECK(!await(me, &op) && op.entry.len == sizes[i] && has_pattern(in, sizes[i], 20 + i));
    }

    /* One in the context, and two that have met a message whose sender then stops. */
    struct op open[3] = {0};
    for (int i = 1; i < SHARERS; i++) {
        order(&peer, i, 30 + i, LARGE);
        UNTIL(me, !peek(me, 30 + i, 0, &op));
    }
    stop_peer(&peer);
    for (int i = 0; i < 3; i++) MUST(fi_trecv(me->srx, in, LARGE, NULL, FI_ADDR_UNSPEC, 30 + i, 0, &open[i]));
    MUST(fi_cancel(&me->srx->fid, &open[0])), MUST(fi_cancel(&me->srx->fid, &open[1])), MUST(fi_close(&eps[2]->fid));
    CHECK(await(me, &open[0]) == FI_ECANCELED && await(me, &open[2]) == FI_ECANCELED && !open[1].endings);
    resume_peer(&peer);
    CHECK(!await(me, &open[1]) && has_pattern(in, LARGE, 31));
    order(&peer, -1, 0, 0), finish(me, &peer);
    MUST(fi_close(&eps[0]->fid)), MUST(fi_close(&eps[1]->fid)), close_node(me);
}

SCENARIO(a_datagram_is_sent_whatever_its_peer_does) {
    struct setup setup = {.type = FI_EP_DGRAM};
    struct node *me = open_node(setup);
    struct peer peer = start(me, echo, setup), gone = start(me, idle, (struct setup){.type = FI_EP_DGRAM, .cold = true});
    size_t most = me->info->ep_attr->max_msg_size;
    char *in = pages(most);
    EXPECT(fi_send(me->ep, pages(most + 1), most + 1, NULL, peer.addr, NULL), -FI_EMSGSIZE);
    stop_peer(&peer), kill_peer(&gone);
    send_now(me, gone.addr, "lost", 4, 1);
    send_now(me, peer.addr, patterned(most, 1), most, ECHO_TAG);
    resume_peer(&peer);
    CHECK(receive_now(me, peer.addr, in, most, ECHO_TAG) == most && has_pattern(in, most, 1));
    EXPECT(me->anonymous.endings, 0);
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(an_endpoint_takes_the_name_that_it_is_given) {
    struct node *me = open_node((struct setup){0}), other = *me;
    struct peer gone = start(me, idle, COLD);
    kill_peer(&gone);
    MUST(fi_endpoint(me->domain, me->info, &other.ep, NULL));
    MUST(fi_ep_bind(other.ep, &me->av->fid, 0)), MUST(fi_ep_bind(other.ep, &me->cq->fid, FI_TRANSMIT | FI_RECV));
    EXPECT(fi_setname(&other.ep->fid, me->name, me->info->src_addrlen), -FI_EADDRINUSE);
    MUST(fi_setname(&other.ep->fid, gone.name, me->info->src_addrlen)), MUST(fi_enable(other.ep));
    EXPECT(fi_setname(&other.ep->fid, gone.name, me->info->src_addrlen), -FI_EOPBADSTATE);
    warm_between(me, gone.addr, as_node(me, other.ep), insert(me, me->name));
    struct op op = {0};
    MUST(fi_trecv(other.ep, pages(2), 2, NULL, FI_ADDR_UNSPEC, 1, 0, &op));
    send_now(me, gone.addr, "hi", 2, 1);
    MUST(await(me, &op)), MUST(fi_close(&other.ep->fid)), close_node(me);
}

SCENARIO(a_post_that_promises_more_arrives_though_none_follows) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, echo, (struct setup){0});
    check_echo(me, &peer, 8);
    MUST(fi_tsendmsg(me->ep, &(struct fi_msg_tagged){.addr = peer.addr, .tag = ECHO_TAG}, FI_MORE));
    EXPECT(receive_now(me, peer.addr, NULL, 0, ECHO_TAG), 0);
    tell(&peer), finish(me, &peer), close_node(me);
}

static void write_two_regions(struct node *me, struct peer *parent) {
    uint64_t counted = borrow(me, parent).key, other = borrow(me, parent).key, one = 1, old;
    struct op ops[6] = {0};
    MUST(fi_write(me->ep, &one, 8, NULL, parent->addr, 0, other, &ops[0]));
    MUST(fi_read(me->ep, &old, 8, NULL, parent->addr, 0, counted, &ops[1]));
    MUST(fi_write(me->ep, &one, 8, NULL, parent->addr, MIB, counted, &ops[2]));
    MUST(fi_write(me->ep, &one, 8, NULL, parent->addr, 0, counted, &ops[3]));
    MUST(fi_write(me->ep, pages(MIB), MIB, NULL, parent->addr, 0, counted, &ops[4]));
    MUST(fi_atomic(me->ep, &one, 1, NULL, parent->addr, 0, counted, FI_UINT64, FI_SUM, &ops[5]));
    for (size_t i = 0; i < COUNT(ops); i++) EXPECT(await(me, &ops[i]), i == 2 ? FI_EACCES : 0);
}

SCENARIO(a_region_counts_the_writes_that_change_it) {
    struct node *me = open_node((struct setup){.more_caps = FI_RMA_EVENT});
    struct peer peer = start(me, write_two_regions, (struct setup){0});
    struct window windows[2];
    struct fid_cntr *counter;
    uint64_t *bytes = pages(MIB), access = FI_REMOTE_READ | FI_REMOTE_WRITE;
    struct fid_mr *mrs[] = {expose(me, bytes, MIB, access, &windows[0]), expose(me, pages(8), 8, access, &windows[1])};
    MUST(fi_cntr_open(me->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    MUST(fi_mr_bind(mrs[0], &counter->fid, FI_REMOTE_WRITE));
    put(&peer, &windows[0], sizeof *windows), put(&peer, &windows[1], sizeof *windows);
    MUST(fi_cntr_wait(counter, 3, patience * 1000));
    EXPECT(bytes[0], 1);
    finish(me, &peer);
    CHECK(fi_cntr_read(counter) == 3 && fi_close(&counter->fid) == -FI_EBUSY);
    MUST(fi_close(&mrs[0]->fid)), MUST(fi_close(&mrs[1]->fid)), MUST(fi_close(&counter->fid)), close_node(me);
}

SCENARIO(region_counters_forget_closed_endpoints) {
    struct node *me = open_node((struct setup){.more_caps = FI_RMA_EVENT});
    struct fid_cntr *counters[2];
    struct fid_mr *mrs[2];
    for (int i = 0; i < 2; i++) {
        MUST(fi_cntr_open(me->domain, &(struct fi_cntr_attr){0}, &counters[i], NULL));
        mrs[i] = expose(me, pages(8), 8, FI_REMOTE_WRITE, &(struct window){0});
        MUST(fi_mr_bind(mrs[i], &counters[i]->fid, FI_REMOTE_WRITE));
    }
    size_t heap = 0;
    for (int i = 0; i < 1000; i++) {
        MUST(fi_close(&add_endpoint(me, (char[FI_NAME_MAX]){0})->fid));
        if (i == 100) heap = heap_in_use();
    }
    CHECK(heap_in_use() < heap + 64 * KIB);
    for (int i = 0; i < 2; i++) MUST(fi_close(&mrs[i]->fid)), MUST(fi_close(&counters[i]->fid));
    close_node(me);
}

static char last_logged[512];

static int wants_warnings(const struct fi_provider *, enum fi_log_level level, enum fi_log_subsys, uint64_t) {
    return level == FI_LOG_WARN;
}

static void keep_line(const struct fi_provider *provider, enum fi_log_level, enum fi_log_subsys, const char *, int, const char *line) {
    snprintf(last_logged, sizeof last_logged, "%s %s", provider->name, line);
}

SCENARIO(the_log_goes_to_the_callers_own) {
    struct fi_ops_log ops = {.enabled = wants_warnings, .log = keep_line};
    struct fid_logging own = {.ops = &ops}, second = own;
    struct fi_info *hints = hints_for((struct setup){0}), *list;
    MUST(fi_import_log(FI_VERSION(1, 17), 0, &own));
    EXPECT(fi_import_log(FI_VERSION(1, 17), 0, &second), -FI_EALREADY);
    hints->tx_attr->inject_size = MIB;
    EXPECT(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &list), -FI_ENODATA);
    CHECK(!strcmp(last_logged, "ripstop fi_getinfo offers nothing: tx_attr->inject_size asks for 1048576, and we offer 16384\n"));
    MUST(fi_close(&own.fid));
    *last_logged = 0, hints->tx_attr->inject_size++;
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &list) && !*last_logged);
    fi_freeinfo(hints);
}
