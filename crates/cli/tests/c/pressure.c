/* Many peers, slow peers, and running out of things. */
#include "harness.h"
#include <sys/un.h>

/* Answers each request, which is its sender's name. */
struct server { struct node *me; struct op request, replies[1024]; char name[FI_NAME_MAX]; unsigned served; size_t reply_size; };

static void listen_again(struct server *server) {
    server->request = (struct op){0};
    MUST(fi_trecv(server->me->ep, server->name, FI_NAME_MAX, NULL, FI_ADDR_UNSPEC, 1, 0, &server->request));
}

static void serve(struct server *server) {
    static char reply[LARGE];
    if (!server->request.endings) return;
    struct op *op = &server->replies[server->served++ % COUNT(server->replies)];
    if (server->served > COUNT(server->replies)) await(server->me, op);
    *op = (struct op){0};
    fi_addr_t client = insert(server->me, server->name);
    MUST(fi_tsend(server->me->ep, reply, server->reply_size, NULL, client, 2, op));
    MUST(fi_av_remove(server->me->av, &client, 1, 0));
    listen_again(server);
}

static void serve_until_told(struct server *server, struct peer *peer) {
    UNTIL(server->me, (serve(server), has_spoken(peer)));
    hear(NULL, peer);
}

/* The flusher, once started, keeps one. On verbs, the thread that hears of unmapped pages has two. */
static int threads_descriptors(void) { return strcmp(paths, "verbs") ? 1 : 3; }

static void settle(struct server *server, int descriptors) {
    UNTIL(server->me, (serve(server), open_descriptors() <= descriptors));
    for (unsigned i = 0; i < server->served && i < COUNT(server->replies); i++) await(server->me, &server->replies[i]);
}

enum { STORM_PROCESSES = 30, STORM_ENDPOINTS = 10 };

static void dial_all_at_once(struct node *me, struct peer *parent) {
    struct fid_ep *eps[STORM_ENDPOINTS];
    char names[STORM_ENDPOINTS][FI_NAME_MAX];
    struct op replies[STORM_ENDPOINTS] = {0};
    for (int i = 0; i < STORM_ENDPOINTS; i++) eps[i] = add_endpoint(me, names[i]);
    hear(NULL, parent);
    for (int i = 0; i < STORM_ENDPOINTS; i++) {
        MUST(fi_trecv(eps[i], pages(MIB), MIB, NULL, parent->addr, 2, 0, &replies[i]));
        MUST(fi_tinject(eps[i], names[i], FI_NAME_MAX, parent->addr, 1));
    }
    for (int i = 0; i < STORM_ENDPOINTS; i++) MUST(await(me, &replies[i]));
    tell(parent), hear(NULL, parent);
    for (int i = 0; i < STORM_ENDPOINTS; i++) MUST(fi_close(&eps[i]->fid));
}

/* Has every client linked at once, so that no table's size depends on how a later wave is scheduled. */
static void reach_the_peak(struct server *server) {
    struct peer clients[STORM_PROCESSES];
    for (int i = 0; i < STORM_PROCESSES; i++) clients[i] = start(server->me, dial_all_at_once, COLD);
    for (int i = 0; i < STORM_PROCESSES; i++) tell(&clients[i]);
    for (int i = 0; i < STORM_PROCESSES; i++) serve_until_told(server, &clients[i]);
    for (int i = 0; i < STORM_PROCESSES; i++) tell(&clients[i]), finish(server->me, &clients[i]);
}

SCENARIO(a_storm_of_dials_with_a_third_dying) {
    may_be_relayed("each link ends after one reply");
    static struct server server = {.reply_size = MIB};
    limit_descriptors(SIZE_MAX);
    server.me = open_node((struct setup){0});
    listen_again(&server);
    int descriptors = open_descriptors() + threads_descriptors();
    size_t heap = 0;
    reach_the_peak(&server);
    for (unsigned wave = 0, seed = 1; wave < 4; wave++) {
        struct peer clients[STORM_PROCESSES];
        for (int i = 0; i < STORM_PROCESSES; i++) clients[i] = start(server.me, dial_all_at_once, COLD);
        for (int i = 0; i < STORM_PROCESSES; i++) tell(&clients[i]);
        for (int i = 0; i < STORM_PROCESSES; i += 3) {
            for (int polls = rand_r(&seed) % 8; polls--;) pump(server.me), serve(&server);
            kill_peer(&clients[i]);
        }
        for (int i = 0; i < STORM_PROCESSES; i++)
            if (i % 3) serve_until_told(&server, &clients[i]), tell(&clients[i]), finish(server.me, &clients[i]);
        settle(&server, descriptors);
        if (!wave) heap = heap_in_use();
    }
    CHECK(heap_in_use() < heap + 512 * KIB);
    close_node(server.me);
}

#define VISITS scaled(10000)
#define WARM_VISITS scaled(500)

/* Every other visitor gives up on its reply, which the server is left holding. */
static void visit_one_after_another(struct node *me, struct peer *parent) {
    char name[FI_NAME_MAX];
    for (int i = 0; i < VISITS; i++) {
        struct op request = {0}, reply = {0};
        struct fid_ep *ep = add_endpoint(me, name);
        MUST(fi_trecv(ep, NULL, 0, NULL, parent->addr, 2, 0, &reply));
        if (i % 2) MUST(fi_cancel(&ep->fid, &reply));
        MUST(fi_tsend(ep, name, FI_NAME_MAX, NULL, parent->addr, 1, &request));
        MUST(await(me, &request));
        EXPECT(await(me, &reply), i % 2 ? FI_ECANCELED : FI_ETRUNC);
        MUST(fi_close(&ep->fid));
        if (i == WARM_VISITS) tell(parent);
    }
    tell(parent);
}

SCENARIO(a_server_stays_level_as_clients_come_and_go) {
    may_be_relayed("each link ends after one reply");
    static struct server server = {.reply_size = LARGE};
    server.me = open_node((struct setup){0});
    listen_again(&server);
    int descriptors = open_descriptors() + threads_descriptors();
    /* A vendor may take its send buffers only at its first send, which must come before the heap is measured. */
    struct peer clients = start(server.me, visit_one_after_another, (struct setup){0});
    serve_until_told(&server, &clients);
    size_t heap = heap_in_use();
    patience *= 4;
    serve_until_told(&server, &clients);
    /* The last visitor does not wait for its reply, so its dial may not even have been accepted. */
    UNTIL(server.me, (serve(&server), (int)server.served >= VISITS));
    finish(server.me, &clients), settle(&server, descriptors);
    EXPECT((int)server.served, VISITS);
    /* libfabric's own tcp keeps about 260 bytes for every address that it has met. */
    size_t vendors = strcmp(paths, "bridge") ? 0 : 300 * VISITS;
    EXPECT(heap_in_use() < heap + vendors + 256 * KIB ? 0 : heap_in_use() - heap, 0);
    close_node(server.me);
}

enum { FLOOD = 10000, FLOOD_SIZE = 4000 };

static void flood(struct node *me, struct peer *parent) {
    uint64_t message[FLOOD_SIZE / 8] = {0};
    greet(me, parent), hear(NULL, parent);
    for (; message[0] < FLOOD; message[0]++) MUST(fi_tinject(me->ep, message, sizeof message, parent->addr, 1));
    /* The one message that the receiver waits for gets past all the others. */
    send_now(me, parent->addr, message, sizeof message, 2);
    hear(me, parent);
}

SCENARIO(a_flood_is_held_back_and_arrives_in_order) {
    setenv("RIPSTOP_RECEIVE_BUDGET", "4M", 1);
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, flood, (struct setup){0});
    struct peer other = start(me, echo, (struct setup){0});
    uint64_t message[FLOOD_SIZE / 8];
    greet(me, &peer);
    size_t heap = heap_in_use();
    tell(&peer), receive_now(me, peer.addr, message, sizeof message, 2);
    /* Half of the budget, and a note of each message that the sender still has. */
    CHECK(heap_in_use() < heap + 3 * MIB + FLOOD * 500);
    check_echo(me, &other, 100);
    for (uint64_t i = 0; i < FLOOD; i++) CHECK(receive_now(me, peer.addr, message, sizeof message, 1) && message[0] == i);
    tell(&peer), tell(&other), finish(me, &peer), finish(me, &other), close_node(me);
}

SCENARIO(stopped_receivers_do_not_hold_up_another) {
    enum { STOPPED = 16 };
    struct node *me = open_node((struct setup){0});
    struct peer stopped[STOPPED];
    struct op ops[STOPPED] = {0};
    void *out = patterned(LENT / 4, 2);
    for (int i = 0; i < STOPPED; i++) {
        stopped[i] = start(me, lender, (struct setup){0});
        uint64_t key = borrow(me, &stopped[i]).key;
        check_echo(me, &stopped[i], 8), stop_peer(&stopped[i]);
        MUST(fi_write(me->ep, out, LENT / 4, NULL, stopped[i].addr, 0, key, &ops[i]));
    }
    struct peer lively = start(me, echo, (struct setup){0});
    for (int i = 0; i < 50; i++) check_echo(me, &lively, LARGE);
    for (int i = 0; i < STOPPED; i++) {
        CHECK(!ops[i].endings);
        resume_peer(&stopped[i]);
        MUST(await(me, &ops[i]));
        tell(&stopped[i]), finish(me, &stopped[i]);
    }
    tell(&lively), finish(me, &lively), close_node(me);
}

#define CROSSINGS scaled(10000)

static bool is_at(const struct sockaddr_storage *address, int port) {
    char ending[32];
    sprintf(ending, "ripstop/127.0.0.1:%d", port);
    if (address->ss_family == AF_UNIX) return !strcmp(((struct sockaddr_un *)address)->sun_path + 1, ending);
    return address->ss_family == AF_INET && port_of(address) == port;
}

/* The connected sockets that have an end at either name. A vendor's library has sockets of its own. */
static int links_between(const char *ours, const char *theirs) {
    int count = 0;
    for (int fd = 0; fd < 256; fd++) {
        struct sockaddr_storage near = {0}, far = {0};
        if (getpeername(fd, (void *)&far, &(socklen_t){sizeof far})) continue;
        getsockname(fd, (void *)&near, &(socklen_t){sizeof near});
        count += is_at(&near, port_of(ours)) || is_at(&far, port_of(theirs));
    }
    return count;
}

static void cross(struct node *me, struct peer *peer) {
    for (int round = 0; round < CROSSINGS; round++) {
        char name[FI_NAME_MAX], theirs[FI_NAME_MAX];
        struct node fresh = *me;
        fresh.ep = add_endpoint(me, name);
        put(peer, name, sizeof name), get(NULL, peer, theirs, sizeof theirs);
        fi_addr_t addr = insert(me, theirs);
        /* The first is on our own dial, and later ones may be on the peer's. */
        for (int i = 0, got; i < 3; i++) {
            MUST(fi_tinject(fresh.ep, &i, sizeof i, addr, 1));
            CHECK(receive_now(&fresh, addr, &got, sizeof got, 1) && got == i);
        }
        if (round % 100 == 0) UNTIL(me, links_between(name, theirs) == 1);
        tell(peer), hear(me, peer);
        MUST(fi_close(&fresh.ep->fid)), MUST(fi_av_remove(me->av, &addr, 1, 0));
    }
    EXPECT(me->anonymous.endings, 0);
}

SCENARIO(two_sides_that_dial_together_keep_one_link) {
    may_be_relayed("it is about the handshake");
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, cross, COLD);
    cross(me, &peer);
    finish(me, &peer), close_node(me);
}

SCENARIO(hundreds_of_endpoints_share_a_queue_and_a_vector) {
    may_be_relayed("each link has only a word each way");
    enum { ENDPOINTS = 300, PARTNERS = 4 };
    static struct op ops[ENDPOINTS][PARTNERS];
    static int got[ENDPOINTS][PARTNERS];
    struct fid_ep *eps[ENDPOINTS];
    char name[FI_NAME_MAX];
    limit_descriptors(SIZE_MAX);
    struct node *me = open_node((struct setup){0});
    for (int i = 0; i < ENDPOINTS; i++) eps[i] = add_endpoint(me, name), EXPECT(insert(me, name), i);
    for (int i = 0; i < ENDPOINTS; i++)
        for (int k = 0; k < PARTNERS; k++) {
            MUST(fi_recv(eps[i], &got[i][k], sizeof i, NULL, (i + ENDPOINTS - 1 - k) % ENDPOINTS, &ops[i][k]));
            POST(me, fi_inject(eps[i], &i, sizeof i, (i + 1 + k) % ENDPOINTS));
        }
    for (int i = 0; i < ENDPOINTS; i++)
        for (int k = 0; k < PARTNERS; k++) CHECK(!await(me, &ops[i][k]) && (got[i][k] + 1 + k) % ENDPOINTS == i);
    for (int i = 0; i < ENDPOINTS; i++) MUST(fi_close(&eps[i]->fid));
    close_node(me);
}

enum { CROWD = 64 };

static void talk_to_everyone(struct node *none, struct peer *parent) {
    static char names[CROWD][FI_NAME_MAX];
    static struct op ops[2 * CROWD];
    pid_t own = getpid(), got[CROWD];
    (void)none;
    limit_descriptors(1024);
    if (!geteuid()) drop_privileges();
    struct node *me = open_node((struct setup){.wait = FI_WAIT_UNSPEC});
    put(parent, me->name, FI_NAME_MAX), get(NULL, parent, names, sizeof names);
    for (int i = 0; i < CROWD; i++) {
        fi_addr_t addr = insert(me, names[i]);
        MUST(fi_recv(me->ep, &got[i], sizeof own, NULL, addr, &ops[i]));
        MUST(fi_send(me->ep, &own, sizeof own, NULL, addr, &ops[CROWD + i]));
    }
    for (int i = 0; i < 2 * CROWD; i++) MUST(await(me, &ops[i]));
    put(parent, got, sizeof got), hear(me, parent);
    close_node(me);
}

SCENARIO(an_ordinary_user_talks_all_to_all_with_few_descriptors) {
    may_be_relayed("each link has only a word each way");
    static char names[CROWD][FI_NAME_MAX];
    struct peer crowd[CROWD];
    for (int i = 0; i < CROWD; i++) crowd[i] = start(NULL, talk_to_everyone, (struct setup){0});
    for (int i = 0; i < CROWD; i++) get(NULL, &crowd[i], names[i], FI_NAME_MAX);
    for (int i = 0; i < CROWD; i++) put(&crowd[i], names, sizeof names);
    for (int i = 0; i < CROWD; i++) {
        pid_t got[CROWD];
        get(NULL, &crowd[i], got, sizeof got);
        for (int k = 0; k < CROWD; k++) EXPECT(got[k], crowd[k].pid);
    }
    for (int i = 0; i < CROWD; i++) tell(&crowd[i]);
    for (int i = 0; i < CROWD; i++) finish(NULL, &crowd[i]);
}

static void greet_when_told(struct node *me, struct peer *parent) {
    hear(NULL, parent);
    send_now(me, parent->addr, "hello", 5, 1);
    warm(me, parent), echo(me, parent);
}

SCENARIO(running_out_of_descriptors_heals_by_itself) {
    struct node *me = open_node((struct setup){0});
    for (int spare = 0; spare < 3; spare++) {
        struct peer caller = start(me, greet_when_told, COLD), callee = start(me, idle, COLD);
        struct op in = {0}, out = {0};
        int hoard[64], hoarded = 0;
        limit_descriptors(COUNT(hoard));
        while ((hoard[hoarded] = dup(2)) >= 0) hoarded++;
        for (int i = 0; i < spare; i++) close(hoard[--hoarded]);
        MUST(fi_trecv(me->ep, pages(5), 5, NULL, caller.addr, 1, 0, &in));
        MUST(fi_tsend(me->ep, "hello", 5, NULL, callee.addr, 1, &out));
        tell(&caller);
        pump_ms(me, 100);
        CHECK(spare || (!in.endings && !out.endings));
        while (hoarded) close(hoard[--hoarded]);
        CHECK(!await(me, &in) && !await(me, &out));
        warm(me, &caller), check_echo(me, &caller, LARGE);
        tell(&caller), tell(&callee), finish(me, &caller), finish(me, &callee);
    }
    close_node(me);
}

static void echo_with_no_room_to_map(struct node *me, struct peer *parent) {
    char in[8];
    limit_growth(768 * KIB);
    tell(parent);
    if (strcmp(paths, "shm")) receive_now(me, parent->addr, in, 8, ECHO_TAG), send_now(me, parent->addr, in, 8, ECHO_TAG);
    hear(me, parent);
}

SCENARIO(a_peer_that_cannot_map_our_memory_gets_tcp_or_an_error) {
    may_be_relayed("its peer may have no room for a carrier");
    /* As its thread starts, malloc maps 64 MiB too much for a moment. A limit measured then leaves room to map. */
    setenv("RIPSTOP_TOP", "0", 1);
    struct node *me = open_node((struct setup){0});
    for (int round = 0; round < 2; round++) {
        struct peer peer = start(me, echo_with_no_room_to_map, COLD);
        struct op op = {0};
        hear(me, &peer);
        if (strcmp(paths, "shm")) check_echo(me, &peer, 8);
        else CHECK(!fi_tsend(me->ep, NULL, 0, NULL, peer.addr, 1, &op) && await(me, &op) == FI_ECONNREFUSED);
        tell(&peer), finish(me, &peer);
    }
    close_node(me);
}
