/* Scenarios that need a verbs device. scripts/rdma-tests plays them in a guest that has one. */
#include "harness.h"
#include <sys/resource.h>

static FILE *captured;
static int saved_stderr;
static char said[4096];

static void start_capture(void) {
    captured = tmpfile(), saved_stderr = dup(2);
    dup2(fileno(captured), 2);
}

/* Closes the node, and keeps all that the library has printed. */
static void close_and_read(struct node *me) {
    close_node(me);
    dup2(saved_stderr, 2), close(saved_stderr), rewind(captured);
    said[fread(said, 1, sizeof said - 1, captured)] = 0;
    fclose(captured), fputs(said, stderr);
}

static long field(const char *path, const char *name) {
    const char *line = strstr(said, path);
    CHECK(line && strstr(line, name));
    return atol(strstr(line, name) + strlen(name));
}

static int times_said(const char *words) {
    int count = 0;
    for (const char *at = said; (at = strstr(at, words)); at++) count++;
    return count;
}

/* The peer is started first, so that only this process's summary is captured. */
static struct node *watched_node(struct peer *peer, body *run, struct setup setup) {
    *peer = start(NULL, run, setup);
    setenv("RIPSTOP_SUMMARY", "1", 1), start_capture();
    struct node *me = open_node(setup);
    unsetenv("RIPSTOP_SUMMARY");
    return swap_names(me, peer), me;
}

static struct setup peer_setup;
static body *peer_body;

static void open_and_run(struct node *me, struct peer *parent) {
    me = open_node(peer_setup);
    swap_names(me, parent), peer_body(me, parent), close_node(me);
}

SCENARIO(a_short_message_is_one_request_and_no_registration) {
    enum { MESSAGES = 500 };
    struct peer peer;
    peer_body = echo;
    struct node *me = watched_node(&peer, open_and_run, peer_setup);
    for (int i = 0; i < MESSAGES; i++) check_echo(me, &peer, 8);
    tell(&peer), finish(me, &peer), close_and_read(me);
    /* The first are relayed, and some packets only acknowledge. How many of each goes by the clock. */
    CHECK(labs(field("verbs", "requests=") - MESSAGES) < MESSAGES / 4 && !field("verbs", "registrations="));
}

enum { TRANSFERS = 4 };

static void lend_and_send(struct node *me, struct peer *parent) {
    struct window window;
    char *bytes = patterned(MIB, 1);
    struct fid_mr *mr = expose(me, bytes, MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
    put(parent, &window, sizeof window), echo(me, parent);
    for (int i = 0; i < TRANSFERS; i++) send_now(me, parent->addr, bytes, MIB, 1), receive_now(me, parent->addr, bytes, MIB, 1);
    hear(me, parent), MUST(fi_close(&mr->fid));
}

SCENARIO(a_long_transfer_between_regions_is_not_copied) {
    struct peer peer;
    peer_body = lend_and_send;
    struct node *me = watched_node(&peer, open_and_run, peer_setup);
    uint64_t key = borrow(me, &peer).key;
    char *bytes = pages(MIB);
    struct fid_mr *mr = expose(me, bytes, MIB, FI_READ | FI_WRITE, &(struct window){0});
    for (int i = 0; i < 20; i++) check_echo(me, &peer, 0);
    tell(&peer);
    for (int i = 0; i < TRANSFERS; i++) {
        struct op ops[2] = {0};
        CHECK(receive_now(me, peer.addr, memset(bytes, 0, MIB), MIB, 1) == MIB && has_pattern(bytes, MIB, 1));
        CHECK(!fi_write(me->ep, bytes, MIB, NULL, peer.addr, 0, key, &ops[0]) && !await(me, &ops[0]));
        CHECK(!fi_read(me->ep, memset(bytes, 0, MIB), MIB, NULL, peer.addr, 0, key, &ops[1]) && !await(me, &ops[1]));
        CHECK(has_pattern(bytes, MIB, 1));
        send_now(me, peer.addr, bytes, MIB, 1);
    }
    tell(&peer), finish(me, &peer), MUST(fi_close(&mr->fid)), close_and_read(me);
    EXPECT(field("verbs", "sent="), 2 * TRANSFERS * MIB), EXPECT(field("verbs", "received="), 2 * TRANSFERS * MIB);
    /* The buffer keeps its pages, so it keeps its registration. */
    EXPECT(field("verbs", "copied="), 0), EXPECT(field("verbs", "registrations="), 1);
}

enum { STREAMED = 64 * KIB, DEPTH = 32, ROUNDS = 6 };

/* In the last round it posts no receive until all the sends have ended. */
static void take_streams(struct node *me, struct peer *parent) {
    char *bytes = pages(DEPTH * STREAMED);
    echo(me, parent);
    for (int round = 0; round <= ROUNDS; round++) {
        struct op ops[DEPTH] = {0};
        if (round == ROUNDS) tell(parent), hear(me, parent);
        for (int i = 0; i < DEPTH; i++) MUST(fi_trecv(me->ep, bytes + i * STREAMED, STREAMED, NULL, parent->addr, 1, 0, &ops[i]));
        if (round < ROUNDS) tell(parent);
        for (int i = 0; i < DEPTH; i++) CHECK(!await(me, &ops[i]) && is_all(bytes + i * STREAMED, STREAMED, round + i));
    }
}

SCENARIO(a_stream_between_buffers_in_use_is_not_copied_and_waits_for_no_receive) {
    struct peer peer;
    peer_body = take_streams;
    struct node *me = watched_node(&peer, open_and_run, peer_setup);
    char *bytes = pages(DEPTH * STREAMED);
    for (int i = 0; i < 20; i++) check_echo(me, &peer, 0);
    tell(&peer);
    for (int round = 0; round <= ROUNDS; round++) {
        struct op ops[DEPTH] = {0};
        hear(me, &peer);
        for (int i = 0; i < DEPTH; i++)
            MUST(fi_tsend(me->ep, memset(bytes + i * STREAMED, round + i, STREAMED), STREAMED, NULL, peer.addr, 1, &ops[i]));
        for (int i = 0; i < DEPTH; i++) MUST(await(me, &ops[i]));
    }
    tell(&peer), finish(me, &peer), close_and_read(me);
    CHECK(field("verbs", "copied=") <= field("verbs", "sent=") - DEPTH * STREAMED);
}

/* The region stays open throughout, as one does that an MPI has cached for a buffer since freed. */
static void replace_pages_under_a_region(struct node *me, struct peer *parent) {
    struct window window;
    char *bytes = pages(MIB);
    struct fid_mr *mr = expose(me, bytes, MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
    put(parent, &window, sizeof window), echo(me, parent);
    for (int round = 1; round <= TRANSFERS; round++) {
        MUST(madvise(bytes, MIB, MADV_DONTNEED));
        send_now(me, parent->addr, memset(bytes, round, MIB), MIB, 1);
        hear(me, parent);
        CHECK(is_all(bytes, MIB, 100 + round));
        CHECK(receive_now(me, parent->addr, bytes, MIB, 1) == MIB && is_all(bytes, MIB, 200 + round));
    }
    MUST(fi_close(&mr->fid));
}

SCENARIO(a_transfer_uses_the_pages_that_are_now_at_its_address) {
    const struct setup as_open_mpi = {.offered_modes = FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR};
    struct node *me = open_node(as_open_mpi);
    struct peer peer = start(me, replace_pages_under_a_region, as_open_mpi);
    uint64_t key = borrow(me, &peer).key;
    char *bytes = pages(MIB);
    for (int i = 0; i < 20; i++) check_echo(me, &peer, 0);
    tell(&peer);
    for (int round = 1; round <= TRANSFERS; round++) {
        struct op ops[2] = {0};
        CHECK(receive_now(me, peer.addr, bytes, MIB, 1) == MIB && is_all(bytes, MIB, round));
        CHECK(!fi_read(me->ep, memset(bytes, 0, MIB), MIB, NULL, peer.addr, 0, key, &ops[0]) && !await(me, &ops[0]));
        CHECK(is_all(bytes, MIB, round));
        CHECK(!fi_write(me->ep, memset(bytes, 100 + round, MIB), MIB, NULL, peer.addr, 0, key, &ops[1]) && !await(me, &ops[1]));
        tell(&peer);
        send_now(me, peer.addr, memset(bytes, 200 + round, MIB), MIB, 1);
    }
    finish(me, &peer), close_node(me);
}

/* Another user's process gets no shared memory, so it stands for another host. */
static void echo_as_another_user(struct node *me, struct peer *parent) {
    drop_privileges();
    peer_body = echo, open_and_run(me, parent);
}

static void echo_without_verbs(struct node *me, struct peer *parent) {
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1), echo_as_another_user(me, parent);
}

SCENARIO(verbs_is_chosen_unasked_where_both_ends_have_it) {
    unsetenv("RIPSTOP_TRANSPORTS"), unsetenv("RIPSTOP_VERBS_DEVICE"), unsetenv("FI_TCP_IFACE");
    struct peer peers[3];
    peer_setup = (struct setup){.host = DEVICE_HOST};
    for (int i = 1; i < 3; i++) peers[i] = start(NULL, echo_without_verbs, peer_setup);
    struct node *me = watched_node(&peers[0], echo_as_another_user, (struct setup){.host = DEVICE_HOST, .provider = "verbs;ofi_rxm"});
    CHECK(!strcmp(me->info->domain_attr->name, "rxe0") && me->info->ep_attr->protocol == FI_PROTO_RXM);
    for (int i = 0; i < 3; i++) {
        if (i) swap_names(me, &peers[i]);
        for (int k = 0; k < 4; k++) check_echo(me, &peers[i], MIB);
        tell(&peers[i]), finish(me, &peers[i]);
    }
    close_and_read(me);
    CHECK(field("ripstop: verbs", "peers=") == 1 && field("ripstop: verbs", "relayed=") < MIB);
    CHECK(field("ripstop: tcp", "peers=") == 2 && times_said("has only TCP") == 1);
}

SCENARIO(little_lockable_memory_means_smaller_pools_or_tcp) {
    may_be_relayed("what its few buffers cannot hold is relayed, and how much goes by the clock");
    setenv("RIPSTOP_TRANSPORTS", "tcp,verbs", 1);
    struct peer peers[2];
    peer_body = echo;
    for (int i = 0; i < 2; i++) peers[i] = start(NULL, open_and_run, peer_setup);
    MUST(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){200 * KIB, 200 * KIB}));
    drop_privileges(), setenv("RIPSTOP_SUMMARY", "1", 1);
    for (int i = 0; i < 2; i++) {
        if (i) MUST(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}));
        start_capture();
        struct node *me = open_node(peer_setup);
        swap_names(me, &peers[i]);
        for (int k = 0; k < 4; k++) check_echo(me, &peers[i], MIB);
        tell(&peers[i]), finish(me, &peers[i]), close_and_read(me);
        CHECK(times_said("ulimit -l") == 1 && field(i ? "ripstop: tcp" : "ripstop: verbs", "sent=") == 4 * MIB);
        CHECK(i || field("ripstop: verbs", "requests=") > 0);
    }
}

SCENARIO(a_partition_is_used_if_the_port_is_in_it) {
    setenv("RIPSTOP_TRANSPORTS", "tcp,verbs", 1);
    peer_body = echo;
    for (int is_absent = 0; is_absent < 2; is_absent++) {
        struct peer peer = start(NULL, open_and_run, peer_setup);
        setenv("RIPSTOP_VERBS_PARTITION", is_absent ? "0x8001" : " 0X7FFF ", 1), setenv("RIPSTOP_SUMMARY", "1", 1);
        start_capture();
        struct node *me = open_node(peer_setup);
        unsetenv("RIPSTOP_VERBS_PARTITION"), unsetenv("RIPSTOP_SUMMARY"), swap_names(me, &peer);
        for (int k = 0; k < 4; k++) check_echo(me, &peer, MIB);
        tell(&peer), finish(me, &peer), close_and_read(me);
        EXPECT(times_said("is not in partition 0x8001"), is_absent);
        EXPECT(field(is_absent ? "ripstop: tcp" : "ripstop: verbs", "sent="), 4 * MIB);
    }
}

SCENARIO(a_link_resumes_after_its_queue_pair_has_failed) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, echo, (struct setup){0});
    struct op op = {0};
    for (int i = 0; i < 20; i++) check_echo(me, &peer, 8);
    MUST(system("ip address del " DEVICE_HOST "/24 dev rdma0"));
    MUST(fi_tsendmsg(me->ep, &(struct fi_msg_tagged){.addr = peer.addr, .tag = 1, .context = &op}, FI_DELIVERY_COMPLETE));
    pump_ms(me, 1000);
    CHECK(!op.endings);
    MUST(system("ip address add " DEVICE_HOST "/24 dev rdma0"));
    MUST(system("until grep -q ffff:c000:0201 /sys/class/infiniband/rxe0/ports/1/gids/1; do sleep 0.1; done"));
    MUST(await(me, &op));
    for (int i = 0; i < 20; i++) check_echo(me, &peer, 64 * KIB);
    tell(&peer), finish(me, &peer), close_node(me);
}

/* How many of a sort of object the device has, for all processes together. */
static int objects(const char *sort) {
    char line[256];
    FILE *listing = popen("rdma resource show", "r");
    CHECK(fgets(line, sizeof line, listing) && strstr(line, sort) && !pclose(listing));
    return atoi(strstr(line, sort) + strlen(sort));
}

enum { STORM_PROCESSES = 16, STORM_ENDPOINTS = 8, REPLY = 256 * KIB };

static void dial_together(struct node *me, struct peer *parent) {
    struct fid_ep *eps[STORM_ENDPOINTS];
    char names[STORM_ENDPOINTS][FI_NAME_MAX], *in = pages(STORM_ENDPOINTS * REPLY);
    struct op replies[STORM_ENDPOINTS] = {0};
    for (int i = 0; i < STORM_ENDPOINTS; i++) eps[i] = add_endpoint(me, names[i]);
    tell(parent), hear(NULL, parent);
    for (int i = 0; i < STORM_ENDPOINTS; i++) {
        MUST(fi_trecv(eps[i], in + i * REPLY, REPLY, NULL, parent->addr, 2, 0, &replies[i]));
        MUST(fi_tinject(eps[i], names[i], FI_NAME_MAX, parent->addr, 1));
    }
    for (int i = 0; i < STORM_ENDPOINTS; i++) CHECK(!await(me, &replies[i]) && has_pattern(in + i * REPLY, REPLY, 3));
    for (int i = 0; i < STORM_ENDPOINTS; i++) MUST(fi_close(&eps[i]->fid));
    tell(parent);
}

SCENARIO(a_storm_frees_every_queue_pair_and_registration) {
    may_be_relayed("each link ends after one reply");
    enum { ALL = STORM_PROCESSES * STORM_ENDPOINTS };
    static struct op requests[ALL], replies[ALL];
    static char names[ALL][FI_NAME_MAX];
    int pairs = objects(" qp "), registrations = objects(" mr "), served = 0;
    struct node *me = open_node((struct setup){0});
    struct peer clients[STORM_PROCESSES];
    void *reply = patterned(REPLY, 3);
    for (int i = 0; i < ALL; i++) MUST(fi_trecv(me->ep, names[i], FI_NAME_MAX, NULL, FI_ADDR_UNSPEC, 1, 0, &requests[i]));
    for (int i = 0; i < STORM_PROCESSES; i++) clients[i] = start(me, dial_together, COLD), hear(NULL, &clients[i]);
    for (int i = 0; i < STORM_PROCESSES; i++) tell(&clients[i]);
    for (int i = 0; i < STORM_PROCESSES; i += 3) pump_ms(me, 20), kill_peer(&clients[i]);
    for (int i = 0; i < STORM_PROCESSES; i++) {
        while (i % 3 && !has_spoken(&clients[i]))
            for (pump(me); served < ALL && requests[served].endings; served++)
                MUST(fi_tsend(me->ep, reply, REPLY, NULL, insert(me, names[served]), 2, &replies[served]));
        if (i % 3) finish(me, &clients[i]);
    }
    for (int i = 0; i < served; i++) await(me, &replies[i]);
    UNTIL(me, (pump_ms(me, 100), objects(" qp ") == pairs));
    close_node(me);
    EXPECT(objects(" mr "), registrations);
}
