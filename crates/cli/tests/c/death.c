/* Peers that die, close or were never there. */
#include "harness.h"

enum kind { SHORT_SEND, LONG_SEND, RECEIVE, READ, WRITE, ATOMIC, KINDS };

/* Starts an operation that cannot succeed without the peer. */
static void post_kind(struct node *me, enum kind kind, fi_addr_t to, uint64_t key, void *bytes, struct op *op) {
    struct fi_msg_tagged message = {&(struct iovec){bytes, 200}, NULL, 1, to, 3, 0, op, 0};
    switch (kind) {
    case SHORT_SEND: MUST(fi_tsendmsg(me->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)); break;
    case LONG_SEND: MUST(fi_tsend(me->ep, bytes, LENT, NULL, to, 3, op)); break;
    case RECEIVE: MUST(fi_trecv(me->ep, bytes, LENT, NULL, to, 4, 0, op)); break;
    case READ: MUST(fi_read(me->ep, bytes, LENT, NULL, to, 0, key, op)); break;
    case WRITE: MUST(fi_write(me->ep, bytes, LENT, NULL, to, 0, key, op)); break;
    default: MUST(fi_fetch_atomic(me->ep, bytes, 1, NULL, bytes, NULL, to, 0, key, FI_UINT64, FI_SUM, op));
    }
}

SCENARIO(a_dead_peer_ends_every_operation_once) {
    enum { BEFORE_CONTACT, AFTER_CONTACT, WHILE_POSTED, MOMENTS };
    for (int automatic = 0; automatic < 2; automatic++) {
        struct node *me = open_node((struct setup){.progress = automatic ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL});
        struct peer bystander = start(me, echo, (struct setup){0});
        for (int moment = 0; moment < MOMENTS; moment++) {
            struct peer victim = start(me, lender, (struct setup){.cold = moment == BEFORE_CONTACT});
            uint64_t key = borrow(me, &victim).key;
            struct op ops[KINDS] = {0};
            void *buffers[KINDS];
            if (moment != BEFORE_CONTACT) check_echo(me, &victim, 8);
            moment == WHILE_POSTED ? stop_peer(&victim) : kill_peer(&victim);
            /* The receive first: one that is posted after the loss waits for the next dial. */
            for (int i = 0; i < KINDS; i++) {
                enum kind kind = (RECEIVE + i) % KINDS;
                post_kind(me, kind, victim.addr, key, buffers[kind] = pages(LENT), &ops[kind]);
            }
            if (moment == WHILE_POSTED) pump_ms(me, 20), kill_peer(&victim);
            for (int kind = 0; kind < KINDS; kind++) {
                int error = await(me, &ops[kind]);
                if (moment == BEFORE_CONTACT) CHECK(error == FI_ECONNREFUSED && ops[kind].entry.prov_errno == NEVER_LEFT);
                else CHECK(error == FI_ECONNRESET || (moment == AFTER_CONTACT && error == FI_ECONNREFUSED));
                munmap(buffers[kind], LENT);
            }
            if (moment == WHILE_POSTED) EXPECT(ops[READ].entry.prov_errno, OUTCOME_UNKNOWN);
            check_echo(me, &bystander, LARGE);
        }
        tell(&bystander), finish(me, &bystander), close_node(me);
    }
}

SCENARIO(a_send_to_nobody_ends_in_an_error) {
    may_be_relayed("it makes no link");
    struct node *me = open_node((struct setup){0});
    struct peer gone = start(me, idle, COLD);
    kill_peer(&gone);
    for (int i = 1; i <= 8; i++) {
        struct op op = {0};
        MUST(fi_tsend(me->ep, "anyone?", 7, NULL, gone.addr, 1, &op));
        MUST(fi_tinject(me->ep, "anyone?", 7, gone.addr, 1));
        CHECK(await(me, &op) == FI_ECONNREFUSED && op.entry.prov_errno == NEVER_LEFT);
        UNTIL(me, me->anonymous.endings == i);
        EXPECT(me->anonymous.entry.err, FI_ECONNREFUSED);
    }
    close_node(me);
}

/* As DAOS does, which logs each failure. Leaves a send waiting, and returns how many failed first. */
static int retry_until_held(struct node *me, fi_addr_t to, struct op *op) {
    for (int failures = 0; failures < 12; failures++) {
        *op = (struct op){0};
        MUST(fi_tsend(me->ep, NULL, 0, NULL, to, ECHO_TAG, op));
        for (int turn = 0; turn < 150 && !op->endings; turn++) pump_ms(me, 10);
        if (!op->endings) return failures;
        CHECK(op->entry.err == FI_ECONNREFUSED || op->entry.err == FI_ECONNRESET);
    }
    return -1;
}

SCENARIO(a_send_that_is_retried_at_once_waits_for_its_peers_return) {
    struct setup alias = {.provider = "tcp"};
    struct node *me = open_node(alias);
    struct peer peer = start(me, echo, alias);
    struct op op;
    kill_peer(&peer), CHECK(retry_until_held(me, peer.addr, &op) > 0);
    alias.port = port_of(peer.name), peer = start(me, echo, alias);
    /* Only a very slow start outlasts the wait. */
    if (await(me, &op)) send_now(me, peer.addr, NULL, 0, ECHO_TAG);
    receive_now(me, peer.addr, NULL, 0, ECHO_TAG);

    /* The peer's return ended the run. Neither a cancel nor closing waits for the next. */
    op = (struct op){0};
    MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 1, 0, &op)), kill_peer(&peer), CHECK(await(me, &op));
    CHECK(retry_until_held(me, peer.addr, &op) > 0), cancel(me, &op);
    POST(me, fi_tinject(me->ep, NULL, 0, peer.addr, 1)), close_node(me);
}

/* As Mercury does: it reads that its request failed, and cancels the receive for the reply. */
SCENARIO(a_failure_that_is_cancelled_unread_reads_as_a_cancel) {
    may_be_relayed("it makes no link");
    struct node *me = open_node((struct setup){0});
    struct peer gone = start(me, idle, COLD);
    kill_peer(&gone);
    struct op request, reply, bystander;
    struct fi_cq_err_entry entry = {0};
    for (int cancelled = 1; cancelled >= 0; cancelled--) {
        request = reply = bystander = (struct op){0};
        MUST(fi_trecv(me->ep, NULL, 0, NULL, gone.addr, 1, 0, &bystander));
        MUST(fi_trecv(me->ep, NULL, 0, NULL, gone.addr, 1, 0, &reply));
        MUST(fi_tsend(me->ep, "anyone?", 7, NULL, gone.addr, 1, &request));
        for (double limit = now() + patience; fi_cq_read(me->cq, &entry, 1) != -FI_EAVAIL;) CHECK(now() < limit);
        EXPECT(fi_cq_readerr(me->cq, &entry, 0), 1);
        CHECK(entry.op_context == &request && entry.err == FI_ECONNREFUSED);
        if (cancelled) MUST(fi_cancel(&me->ep->fid, &reply));
        EXPECT(await(me, &reply), cancelled ? FI_ECANCELED : FI_ECONNREFUSED);
        EXPECT(await(me, &bystander), FI_ECONNREFUSED);
    }
    close_node(me);
}

SCENARIO(a_successor_is_reached_at_the_old_address) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, echo, (struct setup){0});
    fi_addr_t addr = peer.addr;
    for (int life = 0; life < 6; life++) {
        struct op watch = {0}, knock = {0};
        check_echo(me, &peer, LARGE);
        /* While it lives, nobody else can have its address. */
        struct fi_info *twin = fi_dupinfo(me->info);
        memcpy(twin->src_addr, peer.name, twin->src_addrlen);
        EXPECT(fi_endpoint(me->domain, twin, &(struct fid_ep *){0}, NULL), -FI_EADDRINUSE);
        fi_freeinfo(twin);

        MUST(fi_trecv(me->ep, NULL, 0, NULL, addr, 1, 0, &watch));
        kill_peer(&peer);
        EXPECT(await(me, &watch), FI_ECONNRESET);
        if (life % 2) CHECK(!fi_tsend(me->ep, NULL, 0, NULL, addr, 1, &knock) && await(me, &knock) == FI_ECONNREFUSED);
        peer = start(me, echo, (struct setup){.port = port_of(peer.name)});
        peer.addr = addr;
    }
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(a_client_is_killed_under_open_reads) {
    enum { READS = 32 };
    struct node *me = open_node((struct setup){0});
    struct peer survivor = start(me, lender, (struct setup){0});
    uint64_t survivor_key = borrow(me, &survivor).key;
    char *in = pages(2 * READS * MIB);
    for (unsigned round = 0, seed = 1; round < 8; round++) {
        struct peer victim = start(me, lender, (struct setup){.cold = round % 2});
        uint64_t keys[] = {borrow(me, &victim).key, survivor_key};
        struct op ops[2 * READS] = {0};
        for (int i = 0; i < 2 * READS; i++) {
            char *place = memset(in + i * MIB, 0, MIB);
            MUST(fi_read(me->ep, place, MIB, NULL, i % 2 ? survivor.addr : victim.addr, 0, keys[i % 2], &ops[i]));
        }
        for (int polls = rand_r(&seed) % (1 << round); polls--;) pump(me);
        kill_peer(&victim);
        for (int i = 0; i < 2 * READS; i++) {
            int error = await(me, &ops[i]);
            CHECK(error ? i % 2 == 0 && (error == FI_ECONNRESET || error == FI_ECONNREFUSED) : has_pattern(in + i * MIB, MIB, 1));
        }
    }
    tell(&survivor), finish(me, &survivor), close_node(me);
}

/* Each of its polls waits for a cue, so that it can be killed between any two. */
static void receive_step_by_step(struct node *me, struct peer *parent) {
    struct op op = {0};
    MUST(fi_trecv(me->ep, pages(LENT), LENT, NULL, FI_ADDR_UNSPEC, 3, 0, &op));
    for (;;) hear(NULL, parent), pump(me), put(parent, &op.endings, sizeof op.endings);
}

static void send_step_by_step(struct node *me, struct peer *parent) {
    struct op op = {0};
    MUST(fi_tsend(me->ep, patterned(LENT, 1), LENT, NULL, parent->addr, 4, &op));
    for (;;) hear(NULL, parent), pump(me), put(parent, &op.endings, sizeof op.endings);
}

static void step(struct node *me, struct peer *peer) {
    int ended;
    tell(peer), get(NULL, peer, &ended, sizeof ended);
    MUST(ended);
    pump(me);
}

SCENARIO(either_side_dies_at_each_step_of_a_rendezvous) {
    may_be_relayed("each link ends within its first steps");
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    for (int steps = 0; steps < 7; steps++) {
        struct op sent = {0}, received = {0}, reply = {0};
        struct peer receiver = start(me, receive_step_by_step, COLD);
        char *bytes = pages(LENT);
        /* In pieces, which must fail as one. */
        MUST(fi_tsendv(me->ep, (struct iovec[]){{bytes, MIB}, {bytes + MIB, LENT - MIB}}, NULL, 2, receiver.addr, 3, &sent));
        for (int i = 0; i < steps; i++) step(me, &receiver);
        kill_peer(&receiver);
        CHECK(await(me, &sent));

        struct peer sender = start(me, send_step_by_step, COLD);
        MUST(fi_trecv(me->ep, bytes, LENT, NULL, sender.addr, 4, 0, &received));
        for (int i = 0; i < steps; i++) step(me, &sender);
        /* We dial back meanwhile, so the death may come at any step of either handshake. */
        post_kind(me, LONG_SEND, sender.addr, 0, bytes, &reply);
        kill_peer(&sender);
        CHECK(await(me, &received) && await(me, &reply));
        munmap(bytes, LENT);
    }
    pump_ms(me, 20);
    close_node(me);
}

static void send_one_and_leave(struct node *me, struct peer *parent) {
    send_now(me, parent->addr, "last words", 10, 1);
    hear(me, parent);
}

SCENARIO(a_goodbye_keeps_receives_and_a_death_fails_them) {
    struct node *me = open_node((struct setup){0});
    for (int round = 0; round < 4; round++) {
        bool polite = round / 2;
        struct peer peer = start(me, send_one_and_leave, (struct setup){0});
        struct op directed = {0}, any = {0}, probe = {0}, later = {0}, knock = {0};
        char words[16];
        MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 2, 0, &directed));
        MUST(fi_trecv(me->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 2, 0, &any));
        do {
            probe = (struct op){0};
            MUST(fi_trecvmsg(me->ep, &(struct fi_msg_tagged){.addr = peer.addr, .tag = 1, .context = &probe}, FI_PEEK));
        } while (await(me, &probe));
        /* This one ends with the link, and so shows when the end has been noticed. */
        struct op open = {0};
        MUST(fi_tsend(me->ep, pages(LARGE), LARGE, NULL, peer.addr, 9, &open));
        polite ? (tell(&peer), finish(me, &peer)) : kill_peer(&peer);
        EXPECT(await(me, &open), FI_ECONNRESET);
        pump(me);
        EXPECT(directed.entry.err, polite ? 0 : FI_ECONNRESET);
        CHECK(receive_now(me, peer.addr, words, sizeof words, 1) == 10 && !memcmp(words, "last words", 10));

        MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 2, 0, &later));
        pump_ms(me, 10);
        CHECK(!later.endings && !fi_tsend(me->ep, NULL, 0, NULL, peer.addr, 1, &knock));
        CHECK(await(me, &knock) == FI_ECONNREFUSED && await(me, &later) == FI_ECONNREFUSED && await(me, &directed));
        cancel(me, &any);
    }
    close_node(me);
}

enum { PARTING = 300, PARTING_SIZE = 3000 };
static int parting_manner;

/* The first message is what starts the link, and each after it is reported as sent before the receiver wakes. */
static void send_and_part(struct node *me, struct peer *parent) {
    if (parting_manner & 2) {
        MUST(fi_tinject(me->ep, patterned(PARTING_SIZE, 0), PARTING_SIZE, parent->addr, 0));
    } else {
        greet(me, parent);
        for (int i = 0; i < PARTING; i++) send_now(me, parent->addr, patterned(PARTING_SIZE, i), PARTING_SIZE, i);
    }
    if (parting_manner & 1) exit(0);
}

SCENARIO(closing_or_exiting_loses_nothing_that_was_sent) {
    struct node *me = open_node((struct setup){0});
    for (parting_manner = 0; parting_manner < 4; parting_manner++) {
        struct peer peer = start(me, send_and_part, (struct setup){.cold = parting_manner & 2});
        if (parting_manner & 2) {
            finish(NULL, &peer);
        } else {
            greet(me, &peer);
            /* Bytes that the sender never reads would make an early close reset the link. */
            MUST(fi_tinject(me->ep, "unread", 6, peer.addr, 999));
            pause_ms(300);
        }
        for (int i = 0; i < (parting_manner & 2 ? 1 : PARTING); i++) {
            char in[PARTING_SIZE];
            receive_now(me, FI_ADDR_UNSPEC, in, sizeof in, i);
            CHECK(has_pattern(in, sizeof in, i));
        }
        if (!(parting_manner & 2)) finish(me, &peer);
    }
    close_node(me);
}

static void burst_and_go_quiet(struct node *me, struct peer *parent) {
    greet(me, parent);
    /* The first burst, and the poll after it, earn coalescing for the second. */
    for (int i = 0; i < 50; i++) {
        MUST(fi_tinject(me->ep, &i, sizeof i, parent->addr, 1));
        if (i == 10) pump(me);
    }
    hear(NULL, parent);
}

static void burst_and_leave(struct node *me, struct peer *parent) {
    greet(me, parent);
    for (int i = 0; i < 50; i++) MUST(fi_tinject(me->ep, &i, sizeof i, parent->addr, 1));
    _exit(0);
}

SCENARIO(a_few_last_injects_survive_an_exit_that_runs_no_handler) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, burst_and_leave, (struct setup){0});
    greet(me, &peer), finish(NULL, &peer);
    for (int i = 0, got; i < 50; i++) CHECK(receive_now(me, FI_ADDR_UNSPEC, &got, sizeof got, 1) && got == i);
    close_node(me);
}

SCENARIO(a_burst_arrives_though_its_sender_never_calls_again) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, burst_and_go_quiet, (struct setup){0});
    greet(me, &peer);
    for (int i = 0, got; i < 50; i++) CHECK(receive_now(me, peer.addr, &got, sizeof got, 1) && got == i);
    tell(&peer), finish(me, &peer), close_node(me);
}

static void outlive_a_fork(struct node *me, struct peer *parent) {
    greet(me, parent);
    for (int closes = 0; closes < 2; closes++) {
        struct peer child = {.pid = fork(), .channel = -1};
        if (!child.pid && closes) close_node(me);
        if (!child.pid) exit(0);
        finish(me, &child);
    }
    /* This one holds all that it inherits until the scenario is over. */
    if (!fork()) read(parent->channel, &(char){0}, 1), _exit(0);
    for (char in[8];;) receive_now(me, parent->addr, in, 8, ECHO_TAG), send_now(me, parent->addr, in, 8, ECHO_TAG);
}

SCENARIO(a_forked_child_neither_harms_links_nor_hides_a_death) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, outlive_a_fork, (struct setup){0});
    struct op watch = {0};
    greet(me, &peer);
    MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 1, 0, &watch));
    check_echo(me, &peer, 8);
    int keeps_the_child = dup(peer.channel);
    CHECK(!watch.endings);
    kill_peer(&peer);
    EXPECT(await(me, &watch), FI_ECONNRESET);
    close(keeps_the_child), close_node(me);
}
