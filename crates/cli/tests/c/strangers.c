/* Who is let in: by private and public endpoints, and under the alias shm. */
#include "harness.h"
#include <arpa/inet.h>
#include <malloc.h>

enum { TAG = 1, PRIVATE_LEN = 36, HELD_MAX = 256, DIALS = 300 };
#define PUBLIC ((struct setup){.plain_names = true})

static size_t name_length(struct fid *fid) {
    size_t length = 0;
    return EXPECT(fi_getname(fid, NULL, &length), -FI_ETOOSMALL), length;
}

/* What anybody can find out. */
static struct sockaddr_in bare(const void *name) {
    struct sockaddr_in address = *(const struct sockaddr_in *)name;
    return memset(address.sin_zero, 0, sizeof address.sin_zero), address;
}

static fi_addr_t insert_bare(struct node *me, const void *name) {
    struct sockaddr_in address = bare(name);
    return insert(me, &address);
}

static int deliver(struct node *me, fi_addr_t to, const char *text) {
    struct op op = {0};
    struct fi_msg_tagged message = {&(struct iovec){(void *)text, strlen(text) + 1}, NULL, 1, to, TAG, 0, &op, 0};
    POST(me, fi_tsendmsg(me->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
    return await(me, &op);
}

static int read_word(struct node *me, fi_addr_t from, uint64_t key) {
    struct op op = {0};
    uint64_t word = 0;
    POST(me, fi_read(me->ep, &word, sizeof word, NULL, from, 0, key, &op));
    return CHECK(!await(me, &op) == (word != 0)), op.entry.err;
}

static void expect_text(struct node *me, const char *text) {
    char in[32];
    receive_now(me, FI_ADDR_UNSPEC, in, sizeof in, TAG), CHECK(!strcmp(in, text));
}

static void knock_then_enter(struct node *me, struct peer *parent) {
    struct window window;
    struct node *stranger = open_node((struct setup){0});
    fi_addr_t guessed = insert_bare(stranger, parent->name);
    get(me, parent, &window, sizeof window);
    EXPECT(deliver(stranger, guessed, "stranger"), FI_ECONNREFUSED);
    EXPECT(read_word(stranger, guessed, window.key), FI_ECONNREFUSED);
    MUST(deliver(me, parent->addr, "member")), MUST(read_word(me, parent->addr, window.key));
    close_node(stranger);
}

SCENARIO(a_private_endpoint_lets_in_only_those_who_have_its_name) {
    struct node *me = open_node((struct setup){0});
    struct window window;
    char text[100], port[16];
    EXPECT(name_length(&me->ep->fid), PRIVATE_LEN);
    sprintf(port, "%d", port_of(me->name));
    CHECK(!strcmp(strrchr(fi_av_straddr(me->av, me->name, text, &(size_t){sizeof text}), ':') + 1, port));
    struct fid_mr *region = expose(me, patterned(8, 1), 8, FI_REMOTE_READ, &window);
    for (int i = 0; i < 2; i++) {
        struct peer peer = start(me, knock_then_enter, COLD);
        put(&peer, &window, sizeof window), expect_text(me, "member"), finish(me, &peer);
    }
    EXPECT(me->anonymous.endings, 0), MUST(fi_close(&region->fid)), close_node(me);
}

SCENARIO(private_names_are_inserted_together_and_looked_up_whole) {
    struct node *me = open_node((struct setup){.progress = FI_PROGRESS_AUTO});
    char names[3 * FI_NAME_MAX], found[FI_NAME_MAX], own[FI_NAME_MAX];
    fi_addr_t addrs[3];
    struct fid_ep *others[] = {add_endpoint(me, names), add_endpoint(me, own), add_endpoint(me, found)};
    /* The one in the middle has lost its secret. */
    memcpy(names + PRIVATE_LEN, own, 16), memcpy(names + PRIVATE_LEN + 16, found, PRIVATE_LEN);
    EXPECT(fi_av_insert(me->av, names, 3, addrs, 0, NULL), 3);
    for (int i = 0; i < 3; i++) EXPECT(deliver(me, addrs[i], ""), i == 1 ? FI_ECONNREFUSED : 0);
    size_t length = sizeof found;
    CHECK(!fi_av_lookup(me->av, addrs[0], found, &length) && length == PRIVATE_LEN && !memcmp(found, names, length));
    length = 16;
    CHECK(!fi_av_lookup(me->av, addrs[0], found, &length) && length == 16 && port_of(found) == port_of(names));
    /* Nothing is read beyond a name that was cut short, if nothing is there. */
    char *edge = pages(2 * getpagesize());
    munmap(edge += getpagesize(), getpagesize());
    EXPECT(insert(me, memcpy(edge - 16, own, 16)), addrs[1]);
    EXPECT(insert(me, own), addrs[1]), MUST(deliver(me, addrs[1], ""));
    for (int i = 0; i < 3; i++) MUST(fi_close(&others[i]->fid));
    close_node(me);
}

SCENARIO(an_endpoint_is_public_if_its_address_can_be_built) {
    leave_the_host();
    struct node *me = open_node((struct setup){0});
    enum { PORT, FORMAT, SHORT_BUFFER, SETTING };
    for (int way = PORT; way <= SETTING; way++) {
        struct sockaddr_in name;
        if (way == SETTING) setenv("RIPSTOP_PUBLIC", "1", 1);
        struct node *server = open_node((struct setup){.port = way == PORT ? 7000 : 0, .plain_names = way == FORMAT,
                                                       .offered_modes = FI_MR_PROV_KEY, .progress = FI_PROGRESS_AUTO});
        EXPECT(name_length(&server->ep->fid), way == SHORT_BUFFER ? PRIVATE_LEN : sizeof name);
        EXPECT(server->info->domain_attr->mr_mode, way == SHORT_BUFFER ? 0 : FI_MR_PROV_KEY);
        if (way == SHORT_BUFFER) {
            /* One whose whole name has been asked for stays private. */
            MUST(fi_getname(&server->ep->fid, &name, &(size_t){sizeof name}));
            EXPECT(deliver(me, insert_bare(me, &name), "built"), FI_ECONNREFUSED), MUST(fi_close(&server->ep->fid));
            MUST(fi_endpoint(server->domain, server->info, &server->ep, NULL)), MUST(fi_ep_bind(server->ep, &server->av->fid, 0));
            MUST(fi_ep_bind(server->ep, &server->cq->fid, FI_TRANSMIT | FI_RECV)), MUST(fi_enable(server->ep));
        }
        MUST(fi_getname(&server->ep->fid, &name, &(size_t){sizeof name}));
        MUST(deliver(me, insert_bare(me, &name), "built")), expect_text(server, "built"), close_node(server);
    }
    struct node *counting = open_node((struct setup){.offered_modes = FI_MR_PROV_KEY, .more_caps = FI_RMA_EVENT});
    EXPECT(counting->info->domain_attr->mr_mode, 0), close_node(counting);
    close_node(me);
}

static void hold_the_port(struct node *none, struct peer *parent) {
    (void)none;
    drop_privileges();
    get(NULL, parent, parent->name, sizeof parent->name);
    struct node *me = open_node((struct setup){.port = port_of(parent->name)});
    struct op taken = {0};
    MUST(fi_trecv(me->ep, pages(32), 32, NULL, FI_ADDR_UNSPEC, TAG, 0, &taken));
    tell(parent), get(me, parent, parent->name, sizeof parent->name), EXPECT(taken.endings, 0);
    insert(me, parent->name), tell(parent), MUST(await(me, &taken)), hear(me, parent), close_node(me);
}

SCENARIO(a_private_name_leads_to_no_stranger_that_has_taken_the_port) {
    leave_the_host();
    struct node *me = open_node((struct setup){0}), *gone = open_node((struct setup){0});
    char name[FI_NAME_MAX], port[16];
    fi_addr_t addr = insert(me, memcpy(name, gone->name, sizeof name));
    close_node(gone);

    /* Another user's, which is a stranger until it has our name. */
    struct peer peer = start(NULL, hold_the_port, COLD);
    put(&peer, name, sizeof name), hear(me, &peer);
    EXPECT(deliver(me, addr, "private"), FI_ECONNREFUSED);
    put(&peer, me->name, sizeof me->name), hear(me, &peer);
    MUST(deliver(me, addr, "known")), tell(&peer), finish(me, &peer);

    /* Another job's, which has picked the same port. */
    sprintf(port, "%d", port_of(name));
    setenv("FI_TCP_PORT_LOW_RANGE", port, 1), setenv("FI_TCP_PORT_HIGH_RANGE", port, 1);
    struct node *next = open_node((struct setup){.progress = FI_PROGRESS_AUTO});
    pump_ms(me, 50), EXPECT(deliver(me, addr, "private"), FI_ECONNREFUSED), close_node(next);

    /* One that has been given the whole name. */
    struct fi_info *hints = hints_for((struct setup){.progress = FI_PROGRESS_AUTO}), *info;
    hints->src_addr = memcpy(malloc(PRIVATE_LEN), name, PRIVATE_LEN), hints->src_addrlen = PRIVATE_LEN;
    MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    struct fid_ep *heir = endpoint_for(me, info);
    CHECK(!memcmp(as_node(me, heir)->name, name, PRIVATE_LEN));
    MUST(deliver(me, addr, "heir"));
    MUST(fi_close(&heir->fid)), fi_freeinfo(hints), fi_freeinfo(info), close_node(me);
}

SCENARIO(a_passive_endpoint_is_private_too) {
    struct setup connected = {.type = FI_EP_MSG, .progress = FI_PROGRESS_AUTO};
    struct node *server = listening_node(connected), *me = open_node(connected);
    struct sockaddr_in guessed = bare(server->name);
    uint32_t kind;
    char entry[300];
    me->ep = add_endpoint(me, me->name), MUST(fi_connect(me->ep, &guessed, NULL, 0));
    for (double limit = now() + patience; fi_eq_read(me->eq, &kind, entry, sizeof entry, FI_PEEK) == -FI_EAGAIN;)
        EXPECT(fi_eq_read(server->eq, &kind, entry, sizeof entry, 0), -FI_EAGAIN), CHECK(now() < limit);
    EXPECT(next_event(me).error.err, FI_ECONNREFUSED), MUST(fi_close(&me->ep->fid));

    struct fi_info *hints = hints_for(connected), *info;
    hints->dest_addr = memcpy(malloc(PRIVATE_LEN), server->name, PRIVATE_LEN), hints->dest_addrlen = PRIVATE_LEN;
    MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    me->ep = endpoint_for(me, info), MUST(fi_connect(me->ep, info->dest_addr, NULL, 0));
    struct event request = next_event(server);
    EXPECT(request.kind, FI_CONNREQ), MUST(fi_reject(server->pep, request.info->handle, NULL, 0));
    fi_freeinfo(request.info), fi_freeinfo(hints), fi_freeinfo(info), close_node(me), close_node(server);
}

SCENARIO(a_stranger_that_guesses_region_keys_is_cut_off) {
    enum { TRIES = 200 };
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    for (int is_public = 0; is_public < 2; is_public++) {
        struct setup setup = {.plain_names = is_public, .mr_mode = FI_MR_PROV_KEY, .progress = FI_PROGRESS_AUTO};
        struct node *server = open_node(setup), *me = open_node(PUBLIC), *bystander = open_node(PUBLIC);
        fi_addr_t addr = insert(me, server->name);
        struct window window;
        void *word = patterned(8, 1);
        /* A key that has just been closed is no guess, and nor is one that is tried again. */
        for (int i = 0; i < TRIES; i++) {
            MUST(fi_close(&expose(server, word, 8, FI_REMOTE_READ, &window)->fid));
            CHECK(read_word(me, addr, window.key) == FI_EKEYREJECTED && read_word(me, addr, 0) == FI_EKEYREJECTED);
        }
        struct fid_mr *region = expose(server, word, 8, FI_REMOTE_READ, &window);
        int tries = 1, error;
        while ((error = read_word(me, addr, tries)) == FI_EKEYREJECTED && tries < TRIES) tries++;
        EXPECT(error, is_public ? FI_ECONNRESET : FI_EKEYREJECTED);
        MUST(read_word(bystander, insert(bystander, server->name), window.key));
        /* Each ban is longer, so it soon meets one however slowly it runs. */
        if (is_public) UNTIL(me, read_word(me, addr, ++tries) == FI_ECONNREFUSED);
        UNTIL(me, !read_word(me, addr, window.key));
        MUST(fi_close(&region->fid)), close_node(me), close_node(bystander), close_node(server);
    }
}

static void pose_as_another(struct node *none, struct peer *parent) {
    (void)none;
    setenv("RIPSTOP_ADVERTISE", "198.18.0.1:7001", 1);
    struct node *me = open_node((struct setup){.host = "198.18.0.1", .port = 7002});
    struct op stolen = {0};
    get(NULL, parent, parent->name, sizeof parent->name);
    MUST(fi_trecv(me->ep, pages(32), 32, NULL, FI_ADDR_UNSPEC, 0, ~0ull, &stolen));
    int error = deliver(me, insert(me, parent->name), "impostor");
    put(parent, &error, sizeof error), hear(me, parent), EXPECT(stolen.endings, 0), close_node(me);
}

SCENARIO(nobody_takes_the_messages_of_an_address_that_another_holds) {
    enum { UNLINKED, LINKED, STOPPED, LONG_STOPPED };
    leave_the_host(), shell("ip addr add 198.18.0.1/32 dev lo");
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    for (int holder_is = UNLINKED; holder_is <= LONG_STOPPED; holder_is++) {
        struct node *me = open_node((struct setup){.host = "198.18.0.1", .port = 7000});
        struct peer holder = start(me, echo, (struct setup){.host = "198.18.0.1", .port = 7001, .cold = true});
        struct op heard = {0};
        int error;
        if (holder_is == LINKED) check_echo(me, &holder, 8);
        if (holder_is >= STOPPED) stop_peer(&holder);
        MUST(fi_trecv(me->ep, pages(32), 32, NULL, holder.addr, TAG, 0, &heard));
        struct peer impostor = start(NULL, pose_as_another, COLD);
        put(&impostor, me->name, sizeof me->name);
        if (holder_is == STOPPED) pump_ms(me, 600), resume_peer(&holder);
        get(me, &impostor, &error, sizeof error), EXPECT(error, FI_ECONNREFUSED);
        if (holder_is == LONG_STOPPED) resume_peer(&holder);
        check_echo(me, &holder, 8), EXPECT(me->anonymous.endings + heard.endings, 0), cancel(me, &heard);
        tell(&impostor), finish(me, &impostor), tell(&holder), finish(me, &holder), close_node(me);
    }
}

static void pose_and_leave(struct node *none, struct peer *parent) {
    (void)none;
    setenv("RIPSTOP_ADVERTISE", "198.18.0.1:7001", 1);
    struct node *me = open_node((struct setup){.host = "198.18.0.1", .port = 7002});
    get(NULL, parent, parent->name, sizeof parent->name);
    fi_tinject(me->ep, "impostor", 9, insert(me, parent->name), TAG), pump_ms(me, 100), _exit(0);
}

SCENARIO(an_impostor_that_hangs_up_at_once_leaves_no_message_and_fails_no_receive) {
    leave_the_host(), shell("ip addr add 198.18.0.1/32 dev lo");
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1), progress_only_in_calls();
    struct node *me = open_node((struct setup){.host = "198.18.0.1", .port = 7000});
    struct peer holder = start(me, echo, (struct setup){.host = "198.18.0.1", .port = 7001, .cold = true});
    struct op heard[2] = {0};
    for (int i = 0; i < 2; i++) MUST(fi_trecv(me->ep, pages(32), 32, NULL, holder.addr, TAG + i, 0, &heard[i]));
    struct peer impostor = start(NULL, pose_and_leave, COLD);
    put(&impostor, me->name, sizeof me->name), finish(NULL, &impostor), pump_ms(me, 100), check_echo(me, &holder, 8);
    for (int i = 0; i < 2; i++) EXPECT(heard[i].endings, 0), cancel(me, &heard[i]);
    tell(&holder), finish(me, &holder), close_node(me);
}

static void dial_and_stop(struct node *none, struct peer *parent) {
    (void)none;
    struct node *me = open_node(PUBLIC);
    get(NULL, parent, parent->name, sizeof parent->name);
    fi_addr_t addr = insert(me, parent->name);
    static struct op sent[DIALS];
    struct fid_ep *ends[DIALS];
    for (int i = 0; i < DIALS; i++) {
        ends[i] = add_endpoint(me, (char[FI_NAME_MAX]){0});
        MUST(fi_tsend(ends[i], "late", 5, NULL, addr, TAG, &sent[i]));
    }
    pump_ms(me, 200), tell(parent), hear(NULL, parent);
    for (int i = 0; i < DIALS; i++) MUST(await(me, &sent[i]));
    hear(me, parent);
    for (int i = 0; i < DIALS; i++) MUST(fi_close(&ends[i]->fid));
    close_node(me);
}

SCENARIO(dials_that_wait_for_an_address_check_hold_few_descriptors_and_all_get_through) {
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1), progress_only_in_calls(), limit_descriptors(16 * DIALS);
    struct node *me = open_node(PUBLIC);
    struct peer crowd = start(NULL, dial_and_stop, COLD);
    put(&crowd, me->name, sizeof me->name), hear(NULL, &crowd);
    int before = open_descriptors();
    UNTIL(me, open_descriptors() >= before + 2 * HELD_MAX);
    pump_ms(me, 300), EXPECT(open_descriptors(), before + 2 * HELD_MAX), tell(&crowd);
    for (int i = 0; i < DIALS; i++) expect_text(me, "late");
    tell(&crowd), finish(me, &crowd), close_node(me);
}

/* As when the dialer is behind a NAT, and its private address means something else where we are. */
SCENARIO(a_dialer_whose_address_leads_to_another_service_is_let_in) {
    leave_the_host(), shell("ip addr add 198.18.0.1/32 dev lo");
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), inquiry, error;
    struct sockaddr_in address = {AF_INET, htons(7001), {inet_addr("198.18.0.1")}, {0}};
    CHECK(!bind(listener, (void *)&address, sizeof address) && !listen(listener, 1));
    struct node *me = open_node((struct setup){.host = "198.18.0.1", .port = 7000});
    struct peer peer = start(NULL, pose_as_another, COLD);
    put(&peer, me->name, sizeof me->name), UNTIL(me, (inquiry = accept(listener, NULL, NULL)) >= 0);
    dprintf(inquiry, "220 ready\r\n"), get(me, &peer, &error, sizeof error), MUST(error);
    tell(&peer), finish(me, &peer), close(inquiry), close(listener), close_node(me);
}

static void inject_and_vanish(struct node *me, struct peer *parent) {
    POST(me, fi_tinject(me->ep, "last", 5, parent->addr, TAG)), _exit(0);
}

SCENARIO(a_first_inject_to_a_public_endpoint_survives_its_sender) {
    progress_only_in_calls();
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    struct node *me = open_node(PUBLIC);
    struct peer peer = start(me, inject_and_vanish, (struct setup){.plain_names = true, .cold = true});
    pause_ms(100), expect_text(me, "last"), finish(me, &peer), close_node(me);
}

static void come_as_another_user(struct node *none, struct peer *parent) {
    (void)none;
    drop_privileges();
    struct node *me = open_node((struct setup){.provider = "shm"});
    swap_names(me, parent);
    EXPECT(deliver(me, parent->addr, "stranger"), FI_ECONNREFUSED), tell(parent), hear(me, parent), close_node(me);
}

static void inject_and_exit(struct node *me, struct peer *parent) { POST(me, fi_tinject(me->ep, "ours", 5, parent->addr, TAG)), exit(0); }

SCENARIO(the_shm_alias_takes_only_its_own_user_even_without_shared_memory) {
    leave_the_host();
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    struct setup shm = {.provider = "shm", .cold = true};
    struct node *me = open_node(shm);
    struct peer other = start(NULL, come_as_another_user, shm);
    swap_names(me, &other), hear(me, &other);
    CHECK(deliver(me, other.addr, "ours"));
    tell(&other), finish(me, &other);
    struct peer own = start(me, inject_and_exit, shm);
    expect_text(me, "ours"), finish(me, &own), close_node(me);
}

/* For a job that runs in this namespace. */
SCENARIO(another_user_tries_the_ports_that_it_is_given) {
    char *ports = getenv("RIPSTOP_TEST_PORTS");
    drop_privileges();
    struct node *me = open_node((struct setup){0});
    CHECK(ports && *ports);
    for (char *port = strtok(ports, " "); port; port = strtok(NULL, " ")) {
        fi_addr_t addr = insert(me, &(struct sockaddr_in){AF_INET, htons(atoi(port)), {htonl(INADDR_LOOPBACK)}, {0}});
        EXPECT(deliver(me, addr, "stray"), FI_ECONNREFUSED);
        for (uint64_t key = 0; key < 4; key++) EXPECT(read_word(me, addr, key), FI_ECONNREFUSED);
    }
    close_node(me);
}

static bool is_listening(int fd, struct sockaddr_in *address) {
    int listens = 0;
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
    return listens && !getsockname(fd, (void *)address, &(socklen_t){sizeof *address}) && address->sin_family == AF_INET;
}

/* libfabric's tcp, which the bridge may use, keeps such a connection in its domain with a pointer to the closed endpoint. */
SCENARIO(a_connection_that_speaks_after_its_endpoint_has_closed_harms_no_other) {
    enum { DESCRIPTORS = 256 };
    mallopt(M_PERTURB, 0x5a);
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, echo, (struct setup){0});
    struct sockaddr_in address;
    bool listened[DESCRIPTORS];
    for (int fd = 0; fd < DESCRIPTORS; fd++) listened[fd] = is_listening(fd, &address);

    struct node other = *me;
    other.ep = add_endpoint(me, other.name);
    fi_addr_t to_other = insert(me, other.name);
    warm_between(me, to_other, &other, insert(me, me->name));
    int connections[DESCRIPTORS], count = 0;
    for (int fd = 0; fd < DESCRIPTORS; fd++) {
        if (listened[fd] || !is_listening(fd, &address)) continue;
        connections[count] = socket(AF_INET, SOCK_STREAM, 0);
        MUST(connect(connections[count++], (void *)&address, sizeof address));
    }
    if (!strcmp(getenv("RIPSTOP_BRIDGE") ?: "", "tcp")) EXPECT(count, 2);
    pump_ms(me, 50), MUST(fi_close(&other.ep->fid));

    /* That provider's request for a connection: its version, and 1 in the sender's byte order. */
    struct { uint8_t version, unused[23]; uint64_t one; } request = {.version = 3, .one = 1};
    for (int i = 0; i < count; i++) send(connections[i], &request, sizeof request, MSG_NOSIGNAL);
    pump_ms(me, 50), check_echo(me, &peer, MIB);
    for (int i = 0; i < count; i++) close(connections[i]);
    tell(&peer), finish(me, &peer), close_node(me);
}
