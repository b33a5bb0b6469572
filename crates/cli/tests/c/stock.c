/* Peers that run stock libfabric's tcp provider. */
#include "harness.h"
#include <arpa/inet.h>

#define OURS ((struct setup){.provider = "tcp", .plain_names = true})
#define STOCK ((struct setup){.provider = "tcp", .stock = true, .progress = FI_PROGRESS_MANUAL})

static const size_t SIZES[] = {0, 1, 128, 129, 4096, 4097, 9000, 36 * KIB, 192 * KIB, MIB + 1, 4 * MIB};

/* Above this, tagged messages take the rendezvous, in both libraries. */
static void announce_from(const char *bytes) { setenv("FI_TCP_MAX_SAVED_SIZE", bytes, 1); }

static long post_tagged(struct node *me, fi_addr_t to, void *bytes, size_t length, uint64_t tag, uint64_t flags, struct op *op) {
    struct fi_msg_tagged message = {&(struct iovec){bytes, length}, NULL, 1, to, tag, 0, op, ~tag};
    return fi_tsendmsg(me->ep, &message, FI_COMPLETION | flags);
}

static long post_write(struct node *me, fi_addr_t to, void *bytes, size_t length, uint64_t key, uint64_t flags, struct op *op) {
    struct fi_msg_rma message = {&(struct iovec){bytes, length}, NULL, 1, to, &(struct fi_rma_iov){0, length, key}, 1, op, 77};
    return fi_writemsg(me->ep, &message, FI_COMPLETION | flags);
}

static void dial_and_echo(struct node *me, struct peer *parent) { send_now(me, parent->addr, NULL, 0, 1), echo(me, parent); }

SCENARIO(one_endpoint_has_stock_peers_and_its_own_kind) {
    announce_from("100000");
    struct node *me = open_node(OURS);
    struct peer peers[] = {start(me, echo, STOCK), start(me, dial_and_echo, STOCK), start(me, echo, OURS), start(me, echo, OURS)};
    receive_now(me, peers[1].addr, NULL, 0, 1);
    for (size_t size = 0; size < COUNT(SIZES); size++)
        for (size_t i = 0; i < COUNT(peers); i++) check_echo(me, &peers[i], SIZES[size]);
    for (size_t i = 0; i < COUNT(peers); i++) tell(&peers[i]), finish(me, &peers[i]);
    close_node(me);
}

/* Each size three times: to be received whole, cut short, and discarded. An untagged one comes last. */
static void send_every_size(struct node *me, struct peer *parent) {
    struct op ops[3 * COUNT(SIZES)] = {0}, last = {0};
    for (size_t i = 0; i < COUNT(ops); i++) {
        size_t size = SIZES[i / 3];
        void *bytes = patterned(size, i);
        POST(me, post_tagged(me, parent->addr, bytes, size, i, FI_REMOTE_CQ_DATA | (i % 2 ? FI_DELIVERY_COMPLETE : 0), &ops[i]));
    }
    POST(me, fi_send(me->ep, "last", 4, NULL, parent->addr, &last));
    for (size_t i = 0; i < COUNT(ops); i++) MUST(await(me, &ops[i]));
    MUST(await(me, &last)), idle(me, parent);
}

SCENARIO(a_stock_peers_messages_are_received_in_any_order) {
    /* A window grows to half of it. */
    setenv("RIPSTOP_RECEIVE_BUDGET", "128M", 1);
    for (int rendezvous = 0; rendezvous < 2; rendezvous++) {
        if (rendezvous) announce_from("1000");
        struct node *me = open_node(OURS);
        struct peer peer = start(me, send_every_size, STOCK);
        struct op last = {0};
        CHECK(!fi_recv(me->ep, pages(4), 4, NULL, peer.addr, &last) && !await(me, &last));
        for (size_t i = 3 * COUNT(SIZES); i--;) {
            size_t size = SIZES[i / 3], room = i % 3 == 1 ? size / 2 : size;
            struct op op = {0};
            void *bytes = pages(room);
            struct fi_msg_tagged message = {&(struct iovec){bytes, room}, NULL, 1, peer.addr, i, 0, &op, 0};
            MUST(fi_trecvmsg(me->ep, &message, FI_COMPLETION | (i % 3 == 2 ? FI_PEEK | FI_DISCARD : 0)));
            EXPECT(await(me, &op), room < size ? FI_ETRUNC : 0);
            CHECK(op.entry.len == room && op.entry.data == ~i && (i % 3 == 2 || has_pattern(bytes, room, i)));
        }
        tell(&peer), finish(me, &peer), close_node(me);
    }
}

static void lend_and_receive_on_cue(struct node *me, struct peer *parent) {
    struct window window;
    struct op op = {0};
    struct fid_mr *mr = expose(me, pages(8), 8, FI_REMOTE_WRITE, &window);
    put(parent, &window, sizeof window), hear(me, parent), tell(parent);
    /* It makes no progress, then only that, and then receives. */
    hear(NULL, parent), hear(me, parent);
    CHECK(!fi_recv(me->ep, pages(8), 8, NULL, parent->addr, &op) && !await(me, &op));
    for (uint64_t tag = 1; tag <= 4; tag++) EXPECT(receive_now(me, parent->addr, pages(8), 8, tag), tag < 4 ? 8 : 0);
    idle(me, parent), MUST(fi_close(&mr->fid));
}

SCENARIO(completion_levels_hold_toward_a_stock_peer) {
    struct node *me = open_node(OURS);
    struct peer peer = start(me, lend_and_receive_on_cue, STOCK);
    struct op sent = {0}, put = {0}, delivered = {0}, written = {0}, matched = {0}, empty = {0}, untagged = {0};
    uint64_t key = borrow(me, &peer).key;
    void *bytes = pages(8);
    send_now(me, peer.addr, NULL, 0, 9), tell(&peer), hear(me, &peer);
    MUST(post_tagged(me, peer.addr, bytes, 8, 1, 0, &sent)), MUST(post_write(me, peer.addr, bytes, 8, key, 0, &put));
    MUST(post_tagged(me, peer.addr, bytes, 8, 2, FI_DELIVERY_COMPLETE, &delivered));
    MUST(post_write(me, peer.addr, bytes, 8, key, FI_DELIVERY_COMPLETE, &written));
    MUST(post_tagged(me, peer.addr, bytes, 8, 3, FI_MATCH_COMPLETE, &matched));
    MUST(post_tagged(me, peer.addr, NULL, 0, 4, FI_MATCH_COMPLETE, &empty));
    MUST(fi_sendmsg(me->ep, &(struct fi_msg){&(struct iovec){bytes, 8}, NULL, 1, peer.addr, &untagged, 0}, FI_COMPLETION | FI_MATCH_COMPLETE));
    CHECK(!await(me, &sent) && !await(me, &put));
    pump_ms(me, 50), CHECK(!delivered.endings && !written.endings), tell(&peer);
    CHECK(!await(me, &delivered) && !await(me, &written));
    pump_ms(me, 50), CHECK(!matched.endings && !empty.endings && !untagged.endings), tell(&peer);
    CHECK(!await(me, &matched) && !await(me, &empty) && !await(me, &untagged));
    tell(&peer), finish(me, &peer), close_node(me);
}

/* Writes and reads back every size in three segments, from the last to the first. */
static void access_in_segments(struct node *me, struct peer *parent) {
    uint64_t key = borrow(me, parent).key;
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        size_t size = SIZES[i];
        struct fi_rma_iov segments[] = {{2 * size + 5, size, key}, {size, 5, key}, {0, size, key}};
        struct iovec out = {patterned(2 * size + 5, i), 2 * size + 5}, in = {pages(out.iov_len), out.iov_len};
        struct op write = {0}, read = {0};
        POST(me, fi_writemsg(me->ep, &(struct fi_msg_rma){&out, NULL, 1, parent->addr, segments, 3, &write, i},
                             FI_COMPLETION | FI_REMOTE_CQ_DATA | (i % 2 ? FI_DELIVERY_COMPLETE : 0)));
        POST(me, fi_readmsg(me->ep, &(struct fi_msg_rma){&in, NULL, 1, parent->addr, segments, 3, &read, 0}, FI_COMPLETION));
        CHECK(!await(me, &write) && !await(me, &read) && has_pattern(in.iov_base, in.iov_len, i));
    }
    tell(parent), lender(me, parent);
}

SCENARIO(stock_peers_read_and_write_in_both_directions) {
    struct node *me = open_node(OURS);
    struct peer peer = start(me, access_in_segments, STOCK);
    struct window window;
    char *region = pages(LENT);
    struct fid_mr *mr = expose(me, region, LENT, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
    put(&peer, &window, sizeof window), hear(me, &peer);
    UNTIL(me, me->anonymous.endings == COUNT(SIZES));
    CHECK(me->anonymous.entry.data == COUNT(SIZES) - 1 && has_pattern(region + 8 * MIB + 5, 4 * MIB, COUNT(SIZES) - 1));

    uint64_t key = borrow(me, &peer).key;
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        struct op write = {0}, read = {0}, atomic = {0};
        void *in = pages(SIZES[i]);
        MUST(post_write(me, peer.addr, patterned(SIZES[i], i), SIZES[i], key, i % 2 ? FI_DELIVERY_COMPLETE : 0, &write));
        MUST(fi_atomic(me->ep, &key, 1, NULL, peer.addr, 0, key, FI_UINT64, FI_SUM, &atomic));
        MUST(fi_read(me->ep, in, SIZES[i], NULL, peer.addr, 0, key, &read));
        CHECK(!await(me, &write) && !await(me, &read) && has_pattern(in, SIZES[i], i));
        CHECK(await(me, &atomic) == FI_EOPNOTSUPP && atomic.entry.prov_errno == NEVER_LEFT);
    }
    tell(&peer), finish(me, &peer), MUST(fi_close(&mr->fid)), close_node(me);
}

static void write_with_a_bad_key(struct node *me, struct peer *parent) {
    struct op write = {0}, after = {0};
    send_now(me, parent->addr, NULL, 0, 1), tell(parent), hear(NULL, parent);
    MUST(post_write(me, parent->addr, pages(8), 8, 12345, FI_DELIVERY_COMPLETE, &write));
    MUST(post_tagged(me, parent->addr, NULL, 0, 2, 0, &after)), tell(parent);
    CHECK(await(me, &write)), await(me, &after);
    dial_and_echo(me, parent);
}

SCENARIO(nothing_follows_a_stock_peers_bad_key) {
    progress_only_in_calls();
    struct node *me = open_node(OURS);
    struct peer peer = start(me, write_with_a_bad_key, STOCK);
    struct op after = {0};
    MUST(fi_trecv(me->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 2, 0, &after));
    /* Both frames are there when we next read. */
    hear(me, &peer), tell(&peer), hear(NULL, &peer);
    for (int greeting = 0; greeting < 2; greeting++) receive_now(me, FI_ADDR_UNSPEC, NULL, 0, 1);
    check_echo(me, &peer, 8), cancel(me, &after);
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(a_dead_stock_peer_ends_every_operation_once) {
    enum { DURING_THE_DIAL, AFTER_CONTACT, WHILE_POSTED, MOMENTS };
    struct node *me = open_node(OURS);
    struct peer bystander = start(me, echo, STOCK);
    check_echo(me, &bystander, 8);
    int descriptors = open_descriptors();
    for (int moment = 0; moment < MOMENTS; moment++) {
        struct peer victim = start(me, lender, STOCK);
        uint64_t key = borrow(me, &victim).key;
        struct op ops[5] = {0};
        char *bytes = pages(LENT);
        if (moment != DURING_THE_DIAL) check_echo(me, &victim, 8);
        moment == AFTER_CONTACT ? kill_peer(&victim) : stop_peer(&victim);
        MUST(fi_trecv(me->ep, bytes, LENT, NULL, victim.addr, 4, 0, &ops[0]));
        MUST(fi_read(me->ep, bytes, LENT, NULL, victim.addr, 0, key, &ops[1]));
        MUST(post_tagged(me, victim.addr, bytes, 8, 3, FI_MATCH_COMPLETE, &ops[2]));
        MUST(post_tagged(me, victim.addr, bytes, LENT, 3, 0, &ops[3]));
        MUST(post_write(me, victim.addr, bytes, LENT, key, 0, &ops[4]));
        if (moment != AFTER_CONTACT) pump_ms(me, 20), kill_peer(&victim);
        for (size_t i = 0; i < COUNT(ops); i++) CHECK(await(me, &ops[i]) == FI_ECONNRESET || ops[i].entry.err == FI_ECONNREFUSED);
        if (moment == WHILE_POSTED) CHECK(ops[3].entry.prov_errno == OUTCOME_UNKNOWN && ops[4].entry.prov_errno == NEVER_LEFT);
        munmap(bytes, LENT), check_echo(me, &bystander, LARGE);
    }
    EXPECT(open_descriptors(), descriptors);
    tell(&bystander), finish(me, &bystander), close_node(me);
}

static void leave(struct node *none, struct peer *parent) { none, parent; }

/* Every order of the two libraries, with either side dialling, and with the death noticed first or not. */
SCENARIO(a_peer_restarts_on_either_library) {
    progress_only_in_calls();
    struct node *me = open_node(OURS);
    struct op watch = {0};
    struct peer peer = start(me, echo, STOCK);
    bool was_stock = true;
    for (int life = 0; life < 64; life++) {
        struct setup setup = life % 4 < 2 ? OURS : STOCK;
        bool dials = life & 4, is_noticed = life & 8, resets = life & 16;
        /* Under "mixed", this moves our own kind between TCP and shared memory. */
        if (life == 32) finish(NULL, (struct peer[]){start(NULL, leave, OURS)});
        check_echo(me, &peer, LARGE), watch = (struct op){0};
        MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 2, 0, &watch));
        /* A process that dies with bytes unread resets its connections, and our own links then try to resume. */
        if (resets) stop_peer(&peer), send_now(me, peer.addr, NULL, 0, 3);
        kill_peer(&peer);
        if (is_noticed) await(me, &watch);
        setup.port = port_of(peer.name), peer = start(me, dials ? dial_and_echo : echo, setup);
        if (dials) pause_ms(5), receive_now(me, FI_ADDR_UNSPEC, NULL, 0, 1);
        /* A post finds out for itself that a stock peer has gone. */
        if (was_stock) check_echo(me, &peer, 8);
        EXPECT(await(me, &watch), FI_ECONNRESET), was_stock = setup.stock;
    }
    EXPECT(me->anonymous.endings, 0), kill_peer(&peer), close_node(me);
}

static void receive_and_lend(struct node *me, struct peer *parent) {
    struct op cut = {0};
    MUST(fi_trecv(me->ep, pages(LENT), LENT, NULL, FI_ADDR_UNSPEC, 3, 0, &cut));
    lender(me, parent);
    /* What came before the cut has arrived. */
    CHECK(cut.endings && cut.entry.err);
    EXPECT(receive_now(me, FI_ADDR_UNSPEC, pages(8), 8, 2), 6);
}

SCENARIO(a_cancel_needs_no_help_from_a_stopped_stock_peer) {
    struct node *me = open_node(OURS);
    struct peer peer = start(me, receive_and_lend, STOCK), bystander = start(me, echo, STOCK);
    struct op read = {0}, send = {0}, queued = {0}, watch = {0};
    uint64_t key = borrow(me, &peer).key;
    void *bytes = pages(LENT);
    MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 1, 0, &watch));

    /* A read's bytes are dropped as they come, and the connection goes on. */
    check_echo(me, &peer, 8), stop_peer(&peer);
    MUST(fi_read(me->ep, bytes, LENT, NULL, peer.addr, 0, key, &read));
    pump_ms(me, 20), cancel(me, &read), munmap(bytes, LENT);
    resume_peer(&peer), check_echo(me, &peer, LARGE), CHECK(!watch.endings);

    stop_peer(&peer), send_now(me, peer.addr, "before", 6, 2);
    MUST(post_tagged(me, peer.addr, bytes = pages(LENT), LENT, 3, 0, &send));
    MUST(post_tagged(me, peer.addr, bytes, 8, 4, 0, &queued));
    pump_ms(me, 20), cancel(me, &queued), cancel(me, &send), munmap(bytes, LENT);
    CHECK(queued.entry.prov_errno == NEVER_LEFT && send.entry.prov_errno == OUTCOME_UNKNOWN);
    check_echo(me, &bystander, LARGE), resume_peer(&peer);
    EXPECT(await(me, &watch), FI_ECONNRESET);
    check_echo(me, &peer, LARGE);
    tell(&peer), finish(me, &peer), tell(&bystander), finish(me, &bystander), close_node(me);
}

static void exchange(struct node *me, struct peer *peer, int polls) {
    struct op sent[4] = {0};
    uint64_t out[COUNT(sent)], in;
    for (uint64_t i = 0; i < COUNT(sent); i++) {
        out[i] = i;
        POST(me, post_tagged(me, peer->addr, &out[i], 8, 1, 0, &sent[i]));
        /* It stops its dial at one step or another, so that the peer's can cross it there. */
        if (!i && polls >= 0) {
            while (polls--) pump(me), pause_ms(1);
            tell(peer), pause_ms(3);
        }
    }
    for (uint64_t i = 0; i < COUNT(sent); i++) CHECK(receive_now(me, peer->addr, &in, 8, 1) == 8 && in == i && !await(me, &sent[i]));
}

static void exchange_on_cue(struct node *me, struct peer *parent) {
    /* It hangs up on our own hello, and then looks at nothing until it has dialled. */
    pump_ms(me, 1 + getpid() % 3), hear(NULL, parent);
    exchange(me, parent, -1), idle(me, parent);
}

SCENARIO(a_stock_peer_and_we_dial_together) {
    progress_only_in_calls(), leave_the_host();
    struct setup ours = OURS, theirs = STOCK;
    ours.port = 7100;
    struct node *me = open_node(ours);
    for (int round = 0; round < 64; round++) {
        theirs.port = ours.port + (round % 2 ? 1 + round : -1 - round);
        struct peer peer = start(me, exchange_on_cue, theirs);
        exchange(me, &peer, round / 2 % 8);
        tell(&peer), finish(me, &peer);
    }
    close_node(me);
}

enum { FLOOD = 40000, FLOOD_SIZE = 3000 };

static void flood(struct node *me, struct peer *parent) {
    char *bytes = pages(FLOOD_SIZE);
    for (uint64_t i = 0; i < FLOOD; i++) send_now(me, parent->addr, memcpy(bytes, &i, 8), FLOOD_SIZE, 1);
    send_now(me, parent->addr, patterned(LENT, 2), LENT, 2);
    tell(parent), idle(me, parent);
}

SCENARIO(a_stock_peers_flood_is_held_back) {
    setenv("RIPSTOP_RECEIVE_BUDGET", "1M", 1);
    struct node *me = open_node(OURS);
    struct peer peer = start(me, flood, STOCK), bystander = start(me, echo, STOCK);
    size_t before = heap_in_use();
    char *bytes = pages(LENT);
    for (uint64_t i = 0; i < FLOOD; i++) {
        if (i == 1) pump_ms(me, 500), check_echo(me, &bystander, LARGE), CHECK(!has_spoken(&peer));
        CHECK(receive_now(me, peer.addr, bytes, FLOOD_SIZE, 1) == FLOOD_SIZE && !memcmp(bytes, &i, 8));
        if (i == 1) CHECK(heap_in_use() < before + 4 * MIB);
    }
    /* One that is longer than the whole budget waits in the stream. */
    pump_ms(me, 100), CHECK(heap_in_use() < before + 4 * MIB);
    CHECK(receive_now(me, peer.addr, bytes, LENT, 2) == LENT && has_pattern(bytes, LENT, 2));
    hear(me, &peer), tell(&peer), finish(me, &peer), tell(&bystander), finish(me, &bystander), close_node(me);
}

static void inject_and_close(struct node *me, struct peer *parent) { POST(me, fi_tinject(me->ep, "only", 4, parent->addr, 1)); }

SCENARIO(a_first_inject_reaches_a_stock_peer_though_we_close_at_once) {
    struct node *me = open_node(STOCK);
    struct peer peer = start(me, inject_and_close, OURS);
    pause_ms(100);
    EXPECT(receive_now(me, FI_ADDR_UNSPEC, pages(4), 4, 1), 4);
    finish(me, &peer), close_node(me);
}

static void inject_and_leave(struct node *me, struct peer *parent) { inject_and_close(me, parent), _exit(0); }

SCENARIO(a_first_inject_reaches_either_kind_of_peer_though_no_handler_runs) {
    for (int stock = 0; stock < 2; stock++) {
        struct node *me = open_node(stock ? STOCK : OURS);
        struct peer peer = start(me, inject_and_leave, OURS);
        pause_ms(100);
        EXPECT(receive_now(me, FI_ADDR_UNSPEC, pages(4), 4, 1), 4);
        finish(me, &peer), close_node(me);
    }
}

SCENARIO(an_inject_that_is_put_off_still_hears_of_a_refusal) {
    struct node *me = open_node(OURS);
    struct peer peer = start(me, idle, STOCK);
    kill_peer(&peer);
    POST(me, fi_tinject(me->ep, NULL, 0, peer.addr, 1));
    UNTIL(me, me->anonymous.endings);
    EXPECT(me->anonymous.entry.err, FI_ECONNREFUSED), close_node(me);
}

static struct setup connected(bool stock) {
    struct setup setup = stock ? STOCK : OURS;
    return setup.type = FI_EP_MSG, setup;
}

static void swap_a_message(struct node *me) {
    struct op sent = {0}, got = {0};
    void *in = pages(LARGE);
    MUST(fi_recv(me->ep, in, LARGE, NULL, 0, &got)), MUST(fi_send(me->ep, patterned(LARGE, 4), LARGE, NULL, 0, &sent));
    CHECK(!await(me, &sent) && !await(me, &got) && has_pattern(in, LARGE, 4));
}

/* The notes are as long as they can be, which is more than a first read takes. */
static void listen_twice(struct peer *peer, bool stock) {
    struct node *me = listening_node(connected(stock));
    put(peer, me->name, sizeof me->name);
    struct event request = next_event(me);
    CHECK(request.kind == FI_CONNREQ && request.length == 256 && has_pattern(request.data, 256, 1));
    MUST(fi_reject(me->pep, request.info->handle, patterned(256, 2), 256));
    me->ep = endpoint_for(me, next_event(me).info);
    MUST(fi_accept(me->ep, patterned(256, 3), 256)), EXPECT(next_event(me).kind, FI_CONNECTED);
    swap_a_message(me), EXPECT(next_event(me).kind, FI_SHUTDOWN);
    tell(peer), close_node(me);
}

static void call_twice(struct peer *peer, bool stock) {
    struct node *me = open_node(connected(stock));
    get(NULL, peer, peer->name, sizeof peer->name);
    for (int call = 0; call < 2; call++) {
        MUST(fi_connect(me->ep = add_endpoint(me, me->name), peer->name, patterned(256, 1), 256));
        struct event answer = next_event(me);
        CHECK(call ? answer.kind == FI_CONNECTED : answer.error.err == FI_ECONNREFUSED);
        CHECK(has_pattern(answer.data, 256, 2 + call));
        if (!call) MUST(fi_close(&me->ep->fid));
    }
    swap_a_message(me), MUST(fi_shutdown(me->ep, 0)), hear(NULL, peer), close_node(me);
}

static void call_and_listen_on_stock(struct node *none, struct peer *parent) { none, call_twice(parent, true), listen_twice(parent, true); }

SCENARIO(a_connection_is_made_with_a_stock_peer_either_way) {
    struct peer peer = start(NULL, call_and_listen_on_stock, STOCK);
    listen_twice(&peer, false), call_twice(&peer, false), finish(NULL, &peer);
}

SCENARIO(a_stock_peers_silent_host_times_out) {
    setenv("RIPSTOP_PEER_TIMEOUT", "2", 1), leave_the_host();
    struct node *me = open_node(OURS);
    struct peer idler = start(me, echo, STOCK), busy = start(me, lender, STOCK), stopped = start(me, lender, STOCK);
    struct op ops[3] = {0};
    char command[300];
    check_echo(me, &idler, 8), check_echo(me, &busy, 8), check_echo(me, &stopped, 8), stop_peer(&stopped);
    MUST(post_write(me, stopped.addr, pages(LENT), LENT, borrow(me, &stopped).key, 0, &ops[2]));
    sprintf(command, "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
                     "add rule inet cut in tcp dport { %d, %d } drop'", port_of(idler.name), port_of(busy.name));
    shell(command);
    MUST(fi_trecv(me->ep, NULL, 0, NULL, idler.addr, 1, 0, &ops[0]));
    send_now(me, busy.addr, "lost", 4, 1);
    MUST(post_write(me, busy.addr, pages(LENT), LENT, borrow(me, &busy).key, 0, &ops[1]));
    CHECK(await(me, &ops[0]) == FI_ECONNRESET && await(me, &ops[1]) == FI_ECONNRESET);
    /* The message that was reported as sent gets an error of its own. A stopped peer is still waited for. */
    CHECK(me->anonymous.endings == 1 && me->anonymous.entry.flags & FI_SEND);
    pump_ms(me, 2000), resume_peer(&stopped), MUST(await(me, &ops[2]));
    kill_peer(&idler), kill_peer(&busy), kill_peer(&stopped), close_node(me);
}

static void dial_on_cue(struct node *me, struct peer *parent) {
    int is_firewalled = 0;
    size_t length = sizeof is_firewalled;
    /* Stock has had the option since 2.1. */
    if (fi_getopt(&me->ep->fid, FI_OPT_ENDPOINT, FI_OPT_FIREWALL_ADDR, &is_firewalled, &length)) is_firewalled = -1;
    put(parent, &is_firewalled, sizeof is_firewalled), hear(me, parent), dial_and_echo(me, parent);
}

SCENARIO(a_peer_behind_a_firewall_is_not_dialled) {
    struct node *me = open_node(OURS);
    for (int round = 0; round < 4; round++) {
        /* Either we know, or the peer says so. */
        bool says_so = round & 2;
        int reported;
        struct op watch = {0};
        setenv("FI_TCP_FIREWALL_ADDR", says_so ? "1" : "0", 1);
        struct peer peer = start(me, dial_on_cue, round & 1 ? STOCK : OURS);
        get(me, &peer, &reported, sizeof reported), CHECK(reported == says_so || (reported < 0 && round & 1));
        MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 2, 0, &watch));
        if (!says_so || reported < 0) {
            EXPECT(fi_av_insert(me->av, peer.name, 1, NULL, FI_FIREWALL_ADDR, NULL), 1);
            EXPECT(fi_tinject(me->ep, NULL, 0, peer.addr, 1), -FI_EFIREWALLADDR);
        }
        tell(&peer), receive_now(me, peer.addr, NULL, 0, 1), check_echo(me, &peer, LARGE);
        kill_peer(&peer), EXPECT(await(me, &watch), FI_ECONNRESET);
        EXPECT(fi_read(me->ep, pages(8), 8, NULL, peer.addr, 0, 1, &watch), -FI_EFIREWALLADDR);
    }
    close_node(me);
}

static fi_addr_t source_of_echo(struct node *me, fi_addr_t to) {
    struct op op = {0};
    MUST(fi_trecv(me->ep, NULL, 0, NULL, to, ECHO_TAG, 0, &op)), send_now(me, to, NULL, 0, ECHO_TAG);
    return MUST(await(me, &op)), op.source;
}

/* The headers are older than this call, which is the tenth of an address vector's. */
static int set_user_id(struct fid_av *av, fi_addr_t addr, fi_addr_t id) {
    return ((int (**)(struct fid_av *, fi_addr_t, fi_addr_t, uint64_t))av->ops)[10](av, addr, id, 0);
}

SCENARIO(completions_name_peers_by_their_user_ids) {
    struct setup ours = OURS;
    ours.more_caps = FI_SOURCE | FI_SOURCE_ERR | FI_AV_USER_ID;
    for (int round = 0; round < 4; round++) {
        struct node *me = open_node(ours);
        bool is_set_later = round & 2;
        if (is_set_later) {
            MUST(fi_close(&me->ep->fid)), MUST(fi_close(&me->av->fid));
            MUST(fi_av_open(me->domain, &(struct fi_av_attr){.flags = FI_AV_USER_ID}, &me->av, NULL));
            me->ep = add_endpoint(me, me->name);
        }
        struct peer peer = start(me, echo, round & 1 ? STOCK : OURS);
        fi_addr_t id = 0x1234567890;
        EXPECT(source_of_echo(me, peer.addr), is_set_later ? FI_ADDR_NOTAVAIL : peer.addr);
        EXPECT(set_user_id(me->av, peer.addr, id), is_set_later ? 0 : -FI_EINVAL);
        EXPECT(fi_av_insert(me->av, peer.name, 1, &id, FI_AV_USER_ID, NULL), is_set_later ? -FI_EINVAL : 1);
        EXPECT(source_of_echo(me, peer.addr), 0x1234567890);
        tell(&peer), finish(me, &peer), close_node(me);
    }
}

/* Stock gives no error for a dial that is refused, only no room. */
static void knock(struct node *me, struct peer *parent) {
    for (hear(me, parent); !has_spoken(parent); pump_ms(me, 10)) EXPECT(fi_tinject(me->ep, NULL, 0, parent->addr, 1), -FI_EAGAIN);
}

SCENARIO(other_stock_peers_are_turned_away) {
    enum { RXM, KEYED, OWN_NAME, CASES };
    leave_the_host(), setenv("FI_LOG_LEVEL", "warn", 1);
    for (int which = 0; which < CASES; which++) {
        struct setup theirs = STOCK;
        theirs.provider = which == RXM ? "tcp;ofi_rxm" : "tcp", theirs.port = 7001 + which;
        struct node *me = open_node((struct setup){.provider = which == OWN_NAME ? "ripstop" : "tcp", .key = which == KEYED ? "sixteen bytes or more" : NULL, .plain_names = true});
        struct peer peer = start(me, knock, theirs);
        struct op op = {0};
        MUST(post_tagged(me, peer.addr, NULL, 0, 1, FI_DELIVERY_COMPLETE, &op));
        CHECK(await(me, &op) == FI_ECONNREFUSED || op.entry.err == FI_ECONNRESET);
        tell(&peer), pump_ms(me, 300), tell(&peer), finish(me, &peer), close_node(me);
    }
}

static void knock_at_the_port(struct node *none, struct peer *parent) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct node *me = open_node(STOCK);
    get(none, parent, &address.sin_port, sizeof address.sin_port), put(parent, me->name, sizeof me->name);
    parent->addr = insert(me, &address), knock(me, parent), hear(NULL, parent), close_node(me);
}

static void receive_one(struct node *none, struct peer *parent) {
    struct node *me = open_node(STOCK);
    (void)none, put(parent, me->name, sizeof me->name), receive_now(me, FI_ADDR_UNSPEC, NULL, 0, 1), idle(me, parent), close_node(me);
}

SCENARIO(a_private_endpoint_dials_stock_peers_and_takes_no_dial_of_theirs) {
    setenv("FI_LOG_LEVEL", "warn", 1);
    struct node *me = open_node((struct setup){.provider = "tcp"});
    struct peer client = start(NULL, knock_at_the_port, STOCK), server = start(NULL, receive_one, STOCK);
    put(&client, &((struct sockaddr_in *)me->name)->sin_port, 2), get(me, &client, client.name, sizeof client.name);
    tell(&client), pump_ms(me, 500), tell(&client), finish(me, &client);
    get(me, &server, server.name, sizeof server.name), send_now(me, insert(me, server.name), NULL, 0, 1);
    tell(&server), finish(me, &server), close_node(me);
}

SCENARIO(a_stock_peer_does_not_displace_a_link_that_works) {
    enum { HEAD_LEN = 32, REJECT = 6 };
    struct node *me = open_node(OURS);
    struct peer peer = start(me, echo, OURS);
    struct op watch = {0};
    check_echo(me, &peer, 8), MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 1, 0, &watch));
    /* A request for a connection, with the peer's port as the dialer's own. */
    unsigned char request[HEAD_LEN + 8] = {[0] = 3, [3] = 8, [HEAD_LEN] = 1};
    memcpy(request + 24, &(uint64_t){1}, 8), memcpy(request + HEAD_LEN + 2, peer.name + 2, 2);
    struct peer impostor = {.channel = socket(AF_INET, SOCK_STREAM, 0)};
    MUST(connect(impostor.channel, (void *)me->name, sizeof(struct sockaddr_in)));
    put(&impostor, request, sizeof request), get(me, &impostor, request, HEAD_LEN), EXPECT(request[1], REJECT);
    check_echo(me, &peer, 8), cancel(me, &watch), close(impostor.channel);
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(the_commands_are_pointed_at_a_stock_peer) {
    struct node *me = open_node(OURS);
    struct peer peer = start(me, echo, STOCK);
    char command[200];
    check_echo(me, &peer, 8);
    sprintf(command, "\"$RIPSTOP\" doctor %s:%d --timeout 300 && \"$RIPSTOP\" top --once --pid %d", inet_ntoa(((struct sockaddr_in *)peer.name)->sin_addr), port_of(peer.name), getpid());
    shell(command), check_echo(me, &peer, 8);
    tell(&peer), finish(me, &peer), close_node(me);
}
