/* Messages, with peers that behave. */
#include "harness.h"

/* Around each change of protocol: a slot, the pool, a frame, a chunk, and the eager limits. */
static const size_t SIZES[] = {0,    1,    24,       25,           512,      513,          4096,    4097,
                               8193, 16384, 16385, 64 * KIB, 64 * KIB + 1, 256 * KIB, 256 * KIB + 1,
                               MIB,  MIB + 1, 3 * MIB + 7};

static void check_sizes(struct setup setup) {
    struct node *me = open_node(setup);
    struct peer peer = start(me, echo, setup);
    for (int round = 0; round < 3; round++)
        for (size_t i = 0; i < COUNT(SIZES); i++) check_echo(me, &peer, SIZES[i]);
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(every_size_arrives) { check_sizes((struct setup){0}); }
SCENARIO(ipv6_works) { check_sizes((struct setup){.host = "::1"}); }
SCENARIO(the_aliases_carry_traffic) {
    check_sizes((struct setup){.provider = "tcp"});
    /* With shared memory, this alias takes no peer that has only TCP. */
    if (!strcmp(paths, "mixed")) paths = "shm";
    /* Its names have no port to find a control socket by. */
    check_sizes((struct setup){.provider = "shm", .cold = true});
}

/* Shared memory keeps a copy of such a buffer, and writes only what differs from it. */
SCENARIO(a_buffer_that_is_sent_again_arrives_with_every_change) {
    static const size_t LENGTHS[] = {5000, 16 * KIB, 100 * KIB + 3, 256 * KIB};
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, echo, (struct setup){0});
    unsigned char *out = patterned(256 * KIB, 1), *in = pages(256 * KIB);
    unsigned seed = 1;
    for (size_t i = 0; i < COUNT(LENGTHS); i++)
        for (int round = 0; round < scaled(300); round++) {
            size_t length = LENGTHS[i] - (round % 7 == 0);
            for (int changes = round % 100 == 99 ? 5000 : round % 3; changes; changes--) out[rand_r(&seed) % length]++;
            out[length - 1] += round % 5 == 0;
            send_now(me, peer.addr, out, length, ECHO_TAG);
            EXPECT(receive_now(me, peer.addr, in, length, ECHO_TAG), length);
            MUST(memcmp(in, out, length));
        }
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(an_endpoint_reaches_itself) {
    struct node *me = open_node((struct setup){0});
    fi_addr_t self = insert(me, me->name);
    warm_between(me, self, me, self);
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        struct op sent = {0};
        void *in = pages(SIZES[i]);
        MUST(fi_tsend(me->ep, patterned(SIZES[i], i), SIZES[i], NULL, self, i, &sent));
        EXPECT(receive_now(me, self, in, SIZES[i], i), SIZES[i]);
        CHECK(has_pattern(in, SIZES[i], i) && !await(me, &sent));
    }
    close_node(me);
}

/* Sends every size under tag 0x100 + i, with its index as data, and then a marker. */
static void send_all_sizes(struct node *me, struct peer *parent) {
    struct op ops[COUNT(SIZES)] = {0};
    greet(me, parent);
    for (size_t i = 0; i < COUNT(SIZES); i++)
        MUST(fi_tsenddata(me->ep, patterned(SIZES[i], i), SIZES[i], NULL, ~i, parent->addr, 0x100 + i, &ops[i]));
    send_now(me, parent->addr, NULL, 0, 1);
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        MUST(await(me, &ops[i]));
        EXPECT(ops[i].entry.flags, FI_SEND | FI_TAGGED);
    }
}

static struct peer start_with_all_sizes_waiting(struct node *me) {
    struct peer peer = start(me, send_all_sizes, (struct setup){0});
    greet(me, &peer);
    receive_now(me, peer.addr, NULL, 0, 1);
    return peer;
}

SCENARIO(wildcards_take_messages_in_order) {
    struct node *me = open_node((struct setup){.more_caps = FI_SOURCE});
    struct peer peer = start_with_all_sizes_waiting(me);
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        struct op op = {0};
        char *in = pages(SIZES[i] + 9);
        size_t cut = SIZES[i] / 3;
        struct iovec pieces[] = {{in, cut}, {NULL, 0}, {in + cut, 1}, {in + cut + 1, SIZES[i] + 8 - cut}};
        MUST(fi_trecvv(me->ep, pieces, NULL, COUNT(pieces), i % 2 ? peer.addr : FI_ADDR_UNSPEC, 0x100, 0xff, &op));
        MUST(await(me, &op));
        EXPECT(op.entry.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
        CHECK(op.entry.tag == 0x100 + i && op.entry.data == ~i && op.entry.len == SIZES[i] && op.source == peer.addr);
        CHECK(has_pattern(in, SIZES[i], i) && is_all(in + SIZES[i], 9, 0));
    }
    finish(me, &peer), close_node(me);
}

static struct fi_cq_err_entry receive_with(struct node *me, struct op *op, void *in, size_t length, uint64_t tag,
                                           uint64_t flags) {
    struct fi_msg_tagged message = {&(struct iovec){in, length}, NULL, !!in, FI_ADDR_UNSPEC, tag, 0, op, 0};
    *op = (struct op){0};
    MUST(fi_trecvmsg(me->ep, &message, flags));
    await(me, op);
    return op->entry;
}

SCENARIO(peek_claim_and_discard) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start_with_all_sizes_waiting(me);
    for (size_t i = COUNT(SIZES); i--;) {
        struct op op, other;
        void *in = pages(SIZES[i]);
        struct fi_cq_err_entry seen = receive_with(me, &op, NULL, 0, 0x100 + i, FI_PEEK);
        CHECK(!seen.err && seen.len == SIZES[i] && seen.tag == 0x100 + i && seen.data == ~i);
        MUST(receive_with(me, &op, NULL, 0, 0x100 + i, FI_PEEK | (i % 3 ? FI_CLAIM : FI_DISCARD)).err);
        EXPECT(receive_with(me, &other, NULL, 0, 0x100 + i, FI_PEEK).err, FI_ENOMSG);
        if (i % 3 == 1) MUST(receive_with(me, &op, NULL, 0, 0, FI_CLAIM | FI_DISCARD).err);
        if (i % 3 != 2) continue;
        seen = receive_with(me, &op, in, SIZES[i], 0, FI_CLAIM);
        CHECK(!seen.err && seen.len == SIZES[i] && seen.tag == 0x100 + i && has_pattern(in, SIZES[i], i));
    }
    finish(me, &peer), close_node(me);
}

SCENARIO(a_short_receive_is_truncated) {
    struct node *me = open_node((struct setup){0});
    for (int waiting = 0; waiting < 2; waiting++) {
        struct op ops[COUNT(SIZES)] = {0};
        char *in[COUNT(SIZES)];
        struct peer peer = waiting ? start_with_all_sizes_waiting(me) : start(me, send_all_sizes, (struct setup){0});
        for (size_t i = 0; i < COUNT(SIZES); i++)
            MUST(fi_trecv(me->ep, in[i] = pages(SIZES[i]), SIZES[i] / 2, NULL, peer.addr, 0x100 + i, 0, &ops[i]));
        if (!waiting) greet(me, &peer), receive_now(me, peer.addr, NULL, 0, 1);
        for (size_t i = 0; i < COUNT(SIZES); i++) {
            size_t half = SIZES[i] / 2;
            EXPECT(await(me, &ops[i]), SIZES[i] ? FI_ETRUNC : 0);
            struct fi_cq_err_entry entry = ops[i].entry;
            CHECK(entry.len == half && entry.olen == SIZES[i] - half && entry.tag == 0x100 + i && entry.data == ~i);
            CHECK(has_pattern(in[i], half, i) && is_all(in[i] + half, SIZES[i] - half, 0));
        }
        finish(me, &peer);
    }
    close_node(me);
}

static void send_untagged_in_pieces(struct node *me, struct peer *parent) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        struct op op = {0};
        char *out = patterned(SIZES[i], i);
        struct iovec pieces[] = {{out, SIZES[i] / 2}, {out + SIZES[i] / 2, SIZES[i] - SIZES[i] / 2}};
        MUST(fi_sendv(me->ep, pieces, NULL, 2, parent->addr, &op));
        MUST(await(me, &op));
        EXPECT(op.entry.flags, FI_SEND | FI_MSG);
    }
}

static size_t parts_seen;
static void check_part(const struct fi_cq_err_entry *entry) {
    if (!(entry->flags & FI_RECV) || entry->flags & FI_TAGGED || entry->err) return;
    CHECK(entry->len == SIZES[parts_seen] && has_pattern(entry->buf, entry->len, parts_seen));
    parts_seen++;
}

SCENARIO(multi_receive_packs_messages) {
    struct node *me = open_node((struct setup){0});
    struct op buffers[3] = {0};
    /* The first runs low, the second has no room for a mebibyte, and the third stays open. */
    size_t lengths[] = {1100, MIB, 8 * MIB}, least = 100;
    MUST(fi_setopt(&me->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    me->watcher = check_part;
    for (int i = 0; i < 3; i++) {
        struct fi_msg message = {&(struct iovec){pages(lengths[i]), lengths[i]}, NULL, 1, FI_ADDR_UNSPEC, &buffers[i], 0};
        MUST(fi_recvmsg(me->ep, &message, FI_MULTI_RECV));
    }
    struct peer peer = start(me, send_untagged_in_pieces, (struct setup){0});
    UNTIL(me, parts_seen == COUNT(SIZES));
    CHECK(!await(me, &buffers[0]) && buffers[0].parts == 6 && buffers[0].entry.flags & FI_MULTI_RECV);
    CHECK(!await(me, &buffers[1]) && buffers[1].parts == 9 && buffers[2].parts == 3);
    cancel(me, &buffers[2]);
    CHECK(buffers[2].entry.flags & FI_MULTI_RECV);
    finish(me, &peer), close_node(me);
}

static void say_who(struct node *me, struct peer *parent) { send_now(me, parent->addr, &(pid_t){getpid()}, sizeof(pid_t), 5); }

SCENARIO(a_directed_receive_takes_only_its_peer) {
    struct node *me = open_node((struct setup){0});
    struct peer peers[3];
    for (int i = 0; i < 3; i++) peers[i] = start(me, say_who, (struct setup){0}), finish(me, &peers[i]);
    /* A sender that is not in the address vector is known again once it is. */
    MUST(fi_av_remove(me->av, &peers[1].addr, 1, 0));
    EXPECT(insert(me, peers[1].name), 1);
    for (int i = 3; i--;) {
        pid_t who;
        receive_now(me, peers[i].addr, &who, sizeof who, 5);
        EXPECT(who, peers[i].pid);
    }
    close_node(me);
}

static void receive_on_cue(struct node *me, struct peer *parent) {
    char in[8];
    greet(me, parent);
    tell(parent), hear(NULL, parent); /* makes no progress */
    hear(me, parent);                 /* makes progress, with nothing posted */
    for (int i = 0; i < 4; i++) receive_now(me, parent->addr, in, sizeof in, 7);
    hear(me, parent);
}

SCENARIO(completion_levels_wait_for_what_they_name) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){.selective = true, .counters = true});
    struct peer peer = start(me, receive_on_cue, (struct setup){0});
    greet(me, &peer), hear(me, &peer);
    uint64_t before = fi_cntr_read(me->local);
    uint64_t flags[] = {0, FI_COMPLETION | FI_INJECT_COMPLETE, FI_COMPLETION | FI_DELIVERY_COMPLETE,
                        FI_COMPLETION | FI_MATCH_COMPLETE};
    struct op ops[4] = {0};
    for (int i = 0; i < 4; i++)
        MUST(fi_tsendmsg(me->ep, &(struct fi_msg_tagged){&(struct iovec){"levels", 6}, NULL, 1, peer.addr, 7, 0, &ops[i], 0}, flags[i]));
    MUST(await(me, &ops[1]));
    pump_ms(me, 30);
    CHECK(!ops[2].endings && !ops[3].endings);
    tell(&peer);
    MUST(await(me, &ops[2]));
    EXPECT(fi_cntr_wait(me->local, before + 4, 30), -FI_ETIMEDOUT);
    tell(&peer);
    MUST(fi_cntr_wait(me->local, before + 4, -1));
    CHECK(!await(me, &ops[3]) && !ops[0].endings && fi_cntr_read(me->local) == before + 4);
    tell(&peer), finish(me, &peer), close_node(me);
}

/* Long enough for acknowledgements to start waiting for replies. */
enum { DIALOGUE = 1000 };

static void deliver(struct node *me, struct peer *peer, int turn) {
    struct op op = {0};
    struct fi_msg_tagged message = {&(struct iovec){&turn, sizeof turn}, NULL, 1, peer->addr, 7, 0, &op, 0};
    POST(me, fi_tsendmsg(me->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
    MUST(await(me, &op));
}

static void reply_to_all_but_the_last(struct node *me, struct peer *parent) {
    for (int turn = 0, got; turn <= DIALOGUE; turn++) {
        receive_now(me, parent->addr, &got, sizeof got, 7);
        EXPECT(got, turn);
        if (turn < DIALOGUE) deliver(me, parent, turn);
    }
    hear(NULL, parent);
}

SCENARIO(delivery_is_acknowledged_though_the_usual_reply_never_comes) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, reply_to_all_but_the_last, (struct setup){0});
    for (int turn = 0, got; turn <= DIALOGUE; turn++) {
        deliver(me, &peer, turn);
        if (turn < DIALOGUE) receive_now(me, peer.addr, &got, sizeof got, 7);
    }
    tell(&peer), finish(me, &peer), close_node(me);
}

enum { MANY = 20000 };

static void inject_many(struct node *me, struct peer *parent) {
    for (uint64_t i = 0; i < MANY; i++) {
        uint64_t word = i;
        POST(me, fi_tinject(me->ep, &word, sizeof word, parent->addr, i));
        word = 0;
    }
    hear(me, parent);
    EXPECT(me->anonymous.endings, 0);
}

SCENARIO(many_receives_match_in_any_order) {
    static struct op ops[MANY];
    static uint64_t words[MANY];
    struct node *me = open_node((struct setup){0});
    for (int i = MANY - 1; i >= 0; i -= 2) MUST(fi_trecv(me->ep, &words[i], 8, NULL, FI_ADDR_UNSPEC, i, 0, &ops[i]));
    struct peer peer = start(me, inject_many, (struct setup){0});
    MUST(await(me, &ops[MANY - 1]));
    for (int i = MANY - 2; i >= 0; i -= 2) MUST(fi_trecv(me->ep, &words[i], 8, NULL, peer.addr, i, 0, &ops[i]));
    for (int i = 0; i < MANY; i++) CHECK(!await(me, &ops[i]) && words[i] == (uint64_t)i);
    tell(&peer), finish(me, &peer), close_node(me);
}
