/* The limits that an endpoint states: reaching one is FI_EAGAIN, and it heals. */
#include "harness.h"

enum { OPERATIONS_MAX = 1 << 21, UNREAD_MAX = 1 << 20 };

/* How many lines of the log have these words. */
static int logged(FILE *log, const char *words) {
    int count = 0;
    rewind(log);
    for (char line[1024]; fgets(line, sizeof line, log);) count += !!strstr(line, words);
    return count;
}

SCENARIO(a_full_table_holds_back_only_its_own_kind_and_its_own_peer) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, idle, (struct setup){0}), other = start(me, echo, (struct setup){0});
    struct fi_msg_tagged message = {.addr = peer.addr};
    struct op spare[2] = {0};
    FILE *log = tmpfile();
    int saved = dup(2);
    stop_peer(&peer), dup2(fileno(log), 2);
    for (int i = 1; i < OPERATIONS_MAX; i++) MUST(fi_tsend(me->ep, NULL, 0, NULL, peer.addr, 1, NULL));
    MUST(fi_tsend(me->ep, NULL, 0, NULL, peer.addr, 1, &spare[0]));
    for (int i = 0; i < 3; i++) EXPECT(fi_tsendmsg(me->ep, &message, 0), -FI_EAGAIN);
    check_echo(me, &other, LARGE);
    for (int i = 1; i < OPERATIONS_MAX; i++) MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, i, 0, NULL));
    MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 0, 0, &spare[1]));
    for (int i = 0; i < 3; i++) EXPECT(fi_trecvmsg(me->ep, &message, 0), -FI_EAGAIN);
    dup2(saved, 2);
    CHECK(logged(log, "whole share of the unfinished sends") == 1 && logged(log, "table of receives") == 1);

    cancel(me, &spare[0]), cancel(me, &spare[1]);
    MUST(fi_tsend(me->ep, NULL, 0, NULL, peer.addr, 1, NULL));
    MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 1, 0, NULL));
    kill_peer(&peer);
    UNTIL(me, me->anonymous.endings == 2 * OPERATIONS_MAX);
    tell(&other), finish(me, &other), close_node(me);
}

SCENARIO(stopped_peers_hold_their_shares_of_the_queued_injects) {
    static char bytes[4096];
    struct node *me = open_node((struct setup){0});
    struct peer stopped[2], lively = start(me, echo, (struct setup){0});
    for (int i = 0; i < 2; i++) stopped[i] = start(me, idle, (struct setup){0}), stop_peer(&stopped[i]);
    for (int i = 0; i < 2; i++) {
        long result, queued = 0;
        while (!(result = fi_tinject(me->ep, bytes, sizeof bytes, stopped[i].addr, 1))) queued += sizeof bytes;
        EXPECT(result, -FI_EAGAIN);
        EXPECT(queued / MIB, 256 >> i);
    }
    MUST(fi_tinject(me->ep, bytes, sizeof bytes, lively.addr, ECHO_TAG));
    EXPECT(receive_now(me, lively.addr, bytes, sizeof bytes, ECHO_TAG), sizeof bytes);
    size_t heap = heap_in_use();
    kill_peer(&stopped[0]), kill_peer(&stopped[1]);
    UNTIL(me, heap_in_use() < heap - 350 * MIB);
    tell(&lively), finish(me, &lively), close_node(me);
}

static void write_with_data(struct node *me, struct peer *parent) {
    uint64_t key = borrow(me, parent).key;
    struct op op = {0};
    MUST(fi_writedata(me->ep, "x", 1, NULL, 7, parent->addr, 0, key, &op));
    CHECK(await(me, &op) == FI_EOVERRUN && op.entry.prov_errno == NEVER_LEFT);
    tell(parent);
}

SCENARIO(unread_completions_hold_back_posts_peers_and_new_endpoints) {
    struct node *me = open_node((struct setup){.counters = true});
    struct peer peer = start(me, write_with_data, (struct setup){0});
    struct window window;
    char byte = 0;
    struct fid_mr *mr = expose(me, &byte, 1, FI_REMOTE_WRITE, &window);
    for (int i = 0; i < UNREAD_MAX; i++) CHECK(!fi_recv(me->ep, NULL, 0, NULL, peer.addr, NULL) && !fi_cancel(&me->ep->fid, NULL));
    EXPECT(fi_recv(me->ep, NULL, 0, NULL, peer.addr, NULL), -FI_EAGAIN);
    put(&peer, &window, sizeof window);
    while (!has_spoken(&peer)) fi_cntr_read(me->local);
    EXPECT(byte, 0);

    MUST(fi_close(&me->ep->fid));
    MUST(fi_endpoint(me->domain, me->info, &me->ep, NULL));
    MUST(fi_ep_bind(me->ep, &me->av->fid, 0)), MUST(fi_ep_bind(me->ep, &me->cq->fid, FI_TRANSMIT | FI_RECV));
    EXPECT(fi_enable(me->ep), -FI_EAGAIN);
    UNTIL(me, me->anonymous.endings == UNREAD_MAX);
    MUST(fi_enable(me->ep));
    MUST(fi_close(&mr->fid)), finish(me, &peer), close_node(me);
}

SCENARIO(unread_completions_hold_back_a_shared_receive_context) {
    struct node *me = open_node((struct setup){.shared_receives = true});
    struct fi_msg_tagged message = {.addr = FI_ADDR_UNSPEC};
    for (int i = 0; i < UNREAD_MAX; i++) MUST(fi_trecvmsg(me->srx, &message, FI_PEEK));
    EXPECT(fi_trecvmsg(me->srx, &message, FI_PEEK), -FI_EAGAIN);
    UNTIL(me, me->anonymous.endings == UNREAD_MAX);
    MUST(fi_trecvmsg(me->srx, &message, FI_PEEK));
    close_node(me);
}

SCENARIO(unread_completions_close_a_multi_receive_buffer) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){.counters = true});
    fi_addr_t self = insert(me, me->name);
    struct op buffer = {0};
    struct fi_msg message = {&(struct iovec){pages(MIB), MIB}, NULL, 1, FI_ADDR_UNSPEC, &buffer, 0};
    MUST(fi_recvmsg(me->ep, &message, FI_MULTI_RECV));
    for (int i = 0; i < 100; i++) POST(me, fi_inject(me->ep, NULL, 0, self));
    /* Reading a counter makes progress, and leaves the queue alone. */
    while (fi_cntr_read(me->remote) < 100) {}
    for (int i = 0; i < 10; i++) MUST(fi_inject(me->ep, NULL, 0, self));
    while (!fi_trecv(me->ep, NULL, 0, NULL, self, 0, 0, NULL)) MUST(fi_cancel(&me->ep->fid, NULL));
    while (fi_cntr_read(me->remote) < 101) {}
    CHECK(!await(me, &buffer) && buffer.parts < 110);
    close_node(me);
}
