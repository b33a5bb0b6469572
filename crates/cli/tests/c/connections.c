/* Passive and connected endpoints, and their event queues. */
#include "harness.h"
#include <poll.h>

static const struct setup CONNECTED = {.type = FI_EP_MSG};

static struct event expect_event(struct node *me, uint32_t kind) {
    struct event event = next_event(me);
    EXPECT(event.error.err, 0), EXPECT(event.kind, kind);
    return event;
}

/* The child has no endpoint yet, and its parent's name is that of the passive endpoint. */
static struct peer start_caller(struct node *me, body *run) {
    struct peer peer = start(NULL, run, CONNECTED);
    return put(&peer, me->name, sizeof me->name), peer;
}

static struct node *call(struct peer *parent, struct setup setup, const char *note) {
    struct node *me = open_node(setup);
    get(NULL, parent, parent->name, sizeof parent->name);
    me->ep = add_endpoint(me, me->name);
    MUST(fi_connect(me->ep, parent->name, note, strlen(note)));
    return me;
}

static void answer(struct node *me, const char *note) {
    struct event request = expect_event(me, FI_CONNREQ);
    me->ep = endpoint_for(me, request.info);
    fi_freeinfo(request.info);
    MUST(fi_accept(me->ep, note, strlen(note)));
    CHECK(expect_event(me, FI_CONNECTED).fid == &me->ep->fid);
}

static void call_and_lend(struct node *none, struct peer *parent) {
    struct node *me = call(parent, CONNECTED, "knock");
    char name[FI_NAME_MAX] = {0};
    EXPECT(fi_send(me->ep, NULL, 0, NULL, 0, NULL), -FI_ENOTCONN);
    put(parent, me->name, sizeof me->name);
    struct event welcome = expect_event(me, FI_CONNECTED);
    CHECK(!none && welcome.length == 7 && !memcmp(welcome.data, "come in", 7));
    CHECK(!fi_getpeer(me->ep, name, &(size_t){sizeof name}) && port_of(name) == port_of(parent->name));
    EXPECT(fi_connect(me->ep, parent->name, NULL, 0), -FI_EINVAL);
    lender(me, parent), close_node(me);
}

SCENARIO(a_connection_carries_its_data_and_every_operation) {
    struct node *me = listening_node(CONNECTED);
    struct peer peer = start_caller(me, call_and_lend);
    get(NULL, &peer, peer.name, sizeof peer.name);
    struct event request = expect_event(me, FI_CONNREQ);
    CHECK(request.fid == &me->pep->fid && request.length == 5 && !memcmp(request.data, "knock", 5));
    CHECK(!memcmp(request.info->dest_addr, peer.name, request.info->dest_addrlen));
    me->ep = endpoint_for(me, request.info);
    /* The request has been taken, and its handle now names nothing. */
    EXPECT(fi_reject(me->pep, request.info->handle, NULL, 0), -FI_EINVAL);
    fi_freeinfo(request.info);
    EXPECT(fi_accept(me->ep, pages(257), 257), -FI_EINVAL);
    MUST(fi_accept(me->ep, "come in", 7)), expect_event(me, FI_CONNECTED);
    MUST(fi_close(&me->pep->fid)), me->pep = NULL;

    struct op read = {0}, late = {0};
    void *in = pages(LENT);
    MUST(fi_read(me->ep, in, LENT, NULL, FI_ADDR_UNSPEC, 0, borrow(me, &peer).key, &read));
    CHECK(!await(me, &read) && has_pattern(in, LENT, 1));
    for (size_t size = 1; size <= 4 * MIB; size *= 4) check_echo(me, &peer, size);
    tell(&peer), finish(me, &peer), expect_event(me, FI_SHUTDOWN);
    EXPECT(fi_send(me->ep, NULL, 0, NULL, 0, NULL), -FI_ENOTCONN);
    CHECK(!fi_recv(me->ep, NULL, 0, NULL, 0, &late) && await(me, &late) == FI_ECANCELED);
    close_node(me);
}

static void be_turned_away(struct node *me, struct peer *parent) {
    me = call(parent, CONNECTED, "");
    struct op op = {0};
    MUST(fi_recv(me->ep, NULL, 0, NULL, 0, &op));
    struct event refusal = next_event(me);
    CHECK(refusal.error.err == FI_ECONNREFUSED && refusal.error.fid == &me->ep->fid);
    EXPECT(await(me, &op), FI_ECONNREFUSED);
    put(parent, refusal.data, 5), close_node(me);
}

SCENARIO(a_request_that_is_not_accepted_is_refused) {
    may_be_relayed("it makes no link");
    for (int way = 0; way < 6; way++) {
        struct node *me = way == 5 ? open_node((struct setup){0}) : listening_node(CONNECTED);
        if (way == 4) MUST(fi_close(&me->pep->fid)), me->pep = NULL;
        struct peer peer = start_caller(me, be_turned_away);
        struct fi_info *info = way < 3 ? expect_event(me, FI_CONNREQ).info : NULL;
        if (way == 0) MUST(fi_reject(me->pep, info->handle, "busy", 5));
        if (way == 1) MUST(fi_close(info->handle));
        if (way == 2) MUST(fi_close(&endpoint_for(me, info)->fid));
        if (way == 3) {
            CHECK(fi_eq_sread(me->eq, &(uint32_t){0}, pages(64), 64, -1, FI_PEEK) > 0);
            MUST(fi_close(&me->pep->fid)), me->pep = NULL;
            EXPECT(fi_eq_read(me->eq, &(uint32_t){0}, pages(64), 64, 0), -FI_EAGAIN);
        }
        char note[5];
        get(me, &peer, note, sizeof note);
        CHECK(!strcmp(note, way ? "" : "busy"));
        fi_freeinfo(info), finish(me, &peer), close_node(me);
    }
}

static void connect_and_wait(struct node *me, struct peer *parent) {
    me = call(parent, CONNECTED, "");
    struct op op = {0};
    expect_event(me, FI_CONNECTED), warm(me, parent);
    /* Short of delivery, a vendor may drop it with the dead sender's connection. */
    MUST(fi_tsendmsg(me->ep, &(struct fi_msg_tagged){&(struct iovec){"last", 4}, NULL, 1, 0, 1, 0, &op, 0}, FI_DELIVERY_COMPLETE));
    MUST(await(me, &op));
    tell(parent), hear(NULL, parent);
}

SCENARIO(a_dead_peer_ends_its_connection_and_every_operation) {
    struct node *me = listening_node(CONNECTED);
    struct peer peer = start_caller(me, connect_and_wait);
    struct op ops[3] = {0};
    answer(me, ""), warm(me, &peer), hear(me, &peer);
    /* A carrier is judged by the payload that it moves, and none of those below has any that leaves. */
    send_now(me, 0, pages(KIB), KIB, 3);
    /* Its standby thread would answer the read. */
    stop_peer(&peer);
    MUST(fi_tsend(me->ep, pages(LARGE), LARGE, NULL, 0, 2, &ops[0]));
    MUST(fi_trecv(me->ep, pages(8), 8, NULL, 0, 2, 0, &ops[1]));
    MUST(fi_read(me->ep, pages(8), 8, NULL, 0, 0, 0, &ops[2]));
    kill_peer(&peer), expect_event(me, FI_SHUTDOWN);
    for (size_t i = 0; i < COUNT(ops); i++) EXPECT(await(me, &ops[i]), FI_ECONNRESET);
    EXPECT(receive_now(me, 0, pages(8), 8, 1), 4);
    close_node(me);
}

enum { PARTING_MESSAGES = 200, PARTING_SIZE = 32 * KIB };

static void send_and_shut_down(struct node *me, struct peer *parent) {
    me = call(parent, CONNECTED, "");
    struct op open[2] = {0};
    expect_event(me, FI_CONNECTED), warm(me, parent);
    for (int i = 0; i < PARTING_MESSAGES; i++) send_now(me, 0, patterned(PARTING_SIZE, i), PARTING_SIZE, 1);
    MUST(fi_tsend(me->ep, pages(LARGE), LARGE, NULL, 0, 2, &open[0]));
    MUST(fi_trecv(me->ep, NULL, 0, NULL, 0, 2, 0, &open[1]));
    MUST(fi_shutdown(me->ep, 0));
    CHECK(await(me, &open[0]) == FI_ECANCELED && await(me, &open[1]) == FI_ECANCELED);
    hear(NULL, parent), close_node(me);
}

SCENARIO(shutdown_cancels_what_is_open_and_loses_nothing_that_was_sent) {
    struct node *me = listening_node(CONNECTED);
    struct peer peer = start_caller(me, send_and_shut_down);
    void *in = pages(PARTING_SIZE);
    answer(me, ""), warm(me, &peer);
    for (int i = 0; i < PARTING_MESSAGES; i++) CHECK(receive_now(me, 0, in, PARTING_SIZE, 1) && has_pattern(in, PARTING_SIZE, i));
    expect_event(me, FI_SHUTDOWN);
    tell(&peer), finish(me, &peer), close_node(me);
}

static void call_with_key(struct node *me, struct peer *parent) {
    char key[16], right;
    get(NULL, parent, key, sizeof key), get(NULL, parent, &right, 1);
    me = call(parent, (struct setup){.type = FI_EP_MSG, .key = key}, "signed");
    EXPECT(next_event(me).error.err, right ? 0 : FI_ECONNREFUSED);
    tell(parent), close_node(me);
}

SCENARIO(a_passive_endpoint_checks_the_key_and_wakes_its_descriptor) {
    may_be_relayed("it is about the handshake");
    struct node *me = listening_node((struct setup){.type = FI_EP_MSG, .key = "the right key.."});
    struct pollfd ready = {.events = POLLIN};
    MUST(fi_control(&me->eq->fid, FI_GETWAIT, &ready.fd));
    for (char right = 0; right < 2; right++) {
        MUST(fi_trywait(me->fabric, (struct fid *[]){&me->eq->fid}, 1));
        struct peer peer = start(NULL, call_with_key, CONNECTED);
        put(&peer, right ? "the right key.." : "the wrong key..", 16), put(&peer, &right, 1);
        put(&peer, me->name, sizeof me->name);
        EXPECT(poll(&ready, 1, patience * 1000), 1);
        if (right) answer(me, "");
        while (!right && !has_spoken(&peer)) EXPECT(fi_eq_sread(me->eq, &(uint32_t){0}, pages(64), 64, 5, 0), -FI_EAGAIN);
        hear(NULL, &peer), finish(NULL, &peer);
    }
    close_node(me);
}

SCENARIO(requests_beyond_the_backlog_wait_their_turn) {
    may_be_relayed("it is about the handshake");
    enum { CALLS = 40, BACKLOG = 4 };
    struct node *me = listening_node(CONNECTED);
    struct fid_ep *eps[2 * CALLS];
    struct fi_info *undecided[BACKLOG];
    MUST(fi_control(&me->pep->fid, FI_BACKLOG, &(int){BACKLOG}));
    for (int i = 0; i < CALLS; i++) MUST(fi_connect(eps[i] = add_endpoint(me, (char[FI_NAME_MAX]){0}), me->name, NULL, 0));
    for (int done = 0; done < CALLS; done += BACKLOG) {
        for (int i = 0; i < BACKLOG; i++) undecided[i] = expect_event(me, FI_CONNREQ).info;
        EXPECT(fi_eq_sread(me->eq, &(uint32_t){0}, pages(64), 64, 20, 0), -FI_EAGAIN);
        /* Each of these holds its place until it accepts. */
        for (int i = 0; i < BACKLOG; i++) eps[CALLS + done + i] = endpoint_for(me, undecided[i]), fi_freeinfo(undecided[i]);
        MUST(fi_control(&me->pep->fid, FI_BACKLOG, &(int){done + 2 * BACKLOG}));
    }
    for (int i = 0; i < CALLS; i++) MUST(fi_accept(eps[CALLS + i], NULL, 0));
    for (int i = 0; i < 2 * CALLS; i++) expect_event(me, FI_CONNECTED);
    for (int i = 0; i < 2 * CALLS; i++) MUST(fi_close(&eps[i]->fid));
    EXPECT(fi_eq_read(me->eq, &(uint32_t){0}, pages(64), 64, 0), -FI_EAGAIN);
    close_node(me);
}
