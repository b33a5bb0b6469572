/* What is accepted although the receiver has posted nothing, or makes no calls at all. */
#include "harness.h"

enum { TAG = 1, LAST = 2 };

SCENARIO(a_first_message_needs_no_receive) {
    may_be_relayed("it is about the start of a link");
    const size_t sizes[] = {4097, 60000, 64 * KIB, 128 * KIB};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct node *me = open_node((struct setup){0});
        struct peer peer = start(me, idle, COLD);
        /* Far more than a link starts with, so most wait for credit, which needs no receive either. */
        for (int sent = 0; sent < 50; sent++) send_now(me, peer.addr, patterned(sizes[i], 1), sizes[i], TAG);
        tell(&peer), finish(me, &peer), close_node(me);
    }
}

static void inject_numbers(struct node *me, fi_addr_t to, long count, size_t length) {
    static long message[4096 / sizeof(long)];
    for (message[0] = 0; message[0] < count; message[0]++) MUST(fi_tinject(me->ep, message, length, to, TAG));
}

static void receive_numbers(struct node *me, fi_addr_t from, long count) {
    static long message[4096 / sizeof(long)];
    for (long i = 0; i < count; i++) CHECK(receive_now(me, from, message, sizeof message, TAG) && message[0] == i);
}

enum { BURST = 20000, BURST_SIZE = 1000 };

static void inject_and_wait(struct node *me, struct peer *parent) {
    inject_numbers(me, parent->addr, BURST, BURST_SIZE);
    tell(parent), hear(NULL, parent);
}

static void inject_and_close(struct node *me, struct peer *parent) {
    inject_numbers(me, parent->addr, BURST, BURST_SIZE);
    tell(parent);
}

static void inject_and_exit(struct node *me, struct peer *parent) { inject_and_close(me, parent), exit(0); }

SCENARIO(queued_injects_arrive_whatever_their_sender_does_next) {
    body *const senders[] = {inject_and_wait, inject_and_close, inject_and_exit};
    /* With the small budget most of them are only announced. */
    for (int round = 0; round < 6; round++) {
        setenv("RIPSTOP_RECEIVE_BUDGET", round < 3 ? "64M" : "1M", 1);
        setenv("RIPSTOP_PROGRESS", round % 2 ? "standby" : "manual", 1);
        struct node *me = open_node((struct setup){0});
        struct peer peer = start(me, senders[round % 3], COLD);
        hear(NULL, &peer);
        receive_numbers(me, FI_ADDR_UNSPEC, BURST);
        if (round % 3 == 0) tell(&peer);
        finish(me, &peer), close_node(me);
    }
}

static void inject_one_and_exit(struct node *me, struct peer *parent) { inject_numbers(me, parent->addr, 1, 8), exit(0); }

static void inject_one_and_wait(struct node *me, struct peer *parent) { inject_numbers(me, parent->addr, 1, 8), hear(NULL, parent); }

/* With a key, nothing can leave until the sender has answered a challenge. */
SCENARIO(an_inject_arrives_though_its_sender_never_calls_to_finish_the_handshake) {
    may_be_relayed("it is about the handshake");
    struct setup setup = {.key = "secret", .cold = true};
    progress_only_in_calls();
    for (int waits = 0; waits < 2; waits++) {
        struct node *me = open_node(setup);
        struct peer peer = start(me, waits ? inject_one_and_wait : inject_one_and_exit, setup);
        pause_ms(50), receive_numbers(me, FI_ADDR_UNSPEC, 1);
        if (waits) tell(&peer);
        finish(me, &peer), close_node(me);
    }
}

/* Each has injects that the other never receives, and neither waits for that. */
SCENARIO(two_peers_close_on_each_others_injects) {
    setenv("RIPSTOP_RECEIVE_BUDGET", "1M", 1);
    alarm(4 * patience);
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, inject_and_close, (struct setup){0});
    inject_numbers(me, peer.addr, BURST, BURST_SIZE);
    hear(me, &peer), close_node(me), finish(NULL, &peer);
}

enum { FLOOD = 300000 };

static void flood_then_receive(struct node *me, struct peer *other) {
    struct op last = {0};
    inject_numbers(me, other->addr, FLOOD, 8);
    MUST(fi_tsend(me->ep, NULL, 0, NULL, other->addr, LAST, &last));
    receive_now(me, other->addr, NULL, 0, LAST);
    receive_numbers(me, other->addr, FLOOD);
    MUST(await(me, &last));
}

SCENARIO(two_floods_pass_a_barrier_before_any_is_received) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, flood_then_receive, (struct setup){0});
    flood_then_receive(me, &peer);
    finish(me, &peer), close_node(me);
}

static void inject_when_told(struct node *me, struct peer *parent) {
    greet(me, parent), hear(me, parent);
    inject_numbers(me, parent->addr, 5000, 8);
    send_now(me, parent->addr, NULL, 0, LAST);
}

SCENARIO(a_slow_receiver_serves_its_senders_in_turn) {
    struct node *me = open_node((struct setup){.more_caps = FI_SOURCE});
    struct peer peers[4];
    long served[COUNT(peers)] = {0}, number;
    for (size_t i = 0; i < COUNT(peers); i++) peers[i] = start(me, inject_when_told, (struct setup){0}), greet(me, &peers[i]);
    /* All of one sender's messages arrive before any of the next. */
    for (size_t i = 0; i < COUNT(peers); i++) tell(&peers[i]), receive_now(me, peers[i].addr, NULL, 0, LAST);
    for (int i = 0; i < 4000; i++) {
        struct op op = {0};
        MUST(fi_trecv(me->ep, &number, sizeof number, NULL, FI_ADDR_UNSPEC, TAG, 0, &op));
        MUST(await(me, &op));
        EXPECT(number, served[op.source]++);
    }
    for (size_t i = 0; i < COUNT(peers); i++) EXPECT(served[i], 1000), finish(me, &peers[i]);
    close_node(me);
}

static void leave_messages_behind(struct node *me, struct peer *parent) {
    inject_numbers(me, parent->addr, 400, 4096);
    send_now(me, parent->addr, NULL, 0, LAST);
}

SCENARIO(departed_peers_messages_keep_nobody_out_and_are_kept) {
    setenv("RIPSTOP_RECEIVE_BUDGET", "4M", 1);
    struct node *me = open_node((struct setup){0});
    struct peer peers[12];
    for (size_t i = 0; i < COUNT(peers); i++) {
        peers[i] = start(me, leave_messages_behind, (struct setup){0});
        receive_now(me, peers[i].addr, NULL, 0, LAST);
        finish(me, &peers[i]);
    }
    for (size_t i = 0; i < COUNT(peers); i++) receive_numbers(me, peers[i].addr, 400);
    close_node(me);
}

static void inject_more_than_fits(struct node *me, struct peer *parent) {
    greet(me, parent), hear(me, parent);
    inject_numbers(me, parent->addr, 7000, 4096);
    send_now(me, parent->addr, NULL, 0, LAST);
}

SCENARIO(a_receiver_with_little_memory_holds_its_peer_back) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, inject_more_than_fits, (struct setup){0});
    greet(me, &peer);
    limit_growth(20 * MIB);
    tell(&peer);
    receive_now(me, peer.addr, NULL, 0, LAST);
    receive_numbers(me, peer.addr, 7000);
    finish(me, &peer), close_node(me);
}

SCENARIO(posts_fail_when_memory_runs_out_and_all_that_was_accepted_ends) {
    static char bytes[4096];
    for (int kind = 0; kind < 3; kind++) {
        struct node *me = open_node((struct setup){0});
        struct peer peer = start(me, idle, (struct setup){0});
        long accepted = 0, result = 0;
        send_now(me, peer.addr, NULL, 0, TAG), stop_peer(&peer);
        limit_growth(12 * MIB);
        for (; !result; accepted += !result)
            result = kind == 0   ? fi_trecv(me->ep, bytes, 8, NULL, peer.addr, accepted, 0, NULL)
                     : kind == 1 ? fi_read(me->ep, bytes, 8, NULL, peer.addr, 0, 0, NULL)
                                 : fi_tinject(me->ep, bytes, sizeof bytes, peer.addr, TAG);
        EXPECT(result, -FI_ENOMEM);
        kill_peer(&peer);
        /* The first injects had left, and so have ended. */
        UNTIL(me, me->anonymous.endings >= accepted - (kind == 2 ? 50 : 0));
        limit_growth(SIZE_MAX);
        MUST(fi_trecv(me->ep, bytes, 8, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
        close_node(me);
    }
}
