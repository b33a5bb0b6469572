/* What a fault and a peer cost. It uses the scenarios' harness; bench/costs builds and runs it. */
#include "harness.h"

enum { TRIES = 51, CROWDS = 4, CROWD = 500 };

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(double *samples) { return qsort(samples, TRIES, sizeof *samples, ascending), samples[TRIES / 2]; }

static void report_times(const char *what, double *seconds) {
    double middle = median(seconds);
    printf("%-4s %-44s %9.3f ms (worst %.3f)\n", paths, what, middle * 1e3, seconds[TRIES - 1] * 1e3);
}

static double resident_kib(void) {
    long kib = 0;
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    for (char line[256]; fgets(line, sizeof line, file);) sscanf(line, "Rss: %ld", &kib);
    return fclose(file), kib;
}

enum { OPEN = 4 };

/* Leaves a send, a receive, a write and a read open on a peer that has stopped. */
static struct peer strand(struct node *me, struct op ops[OPEN]) {
    static char out[16 * MIB], in[2][MIB];
    struct peer peer = start(me, lender, (struct setup){0});
    uint64_t key = borrow(me, &peer).key;
    check_echo(me, &peer, 8), stop_peer(&peer);
    MUST(fi_tsend(me->ep, out, MIB, NULL, peer.addr, 1, &ops[0]));
    MUST(fi_trecv(me->ep, in[0], MIB, NULL, peer.addr, 1, 0, &ops[1]));
    MUST(fi_write(me->ep, out, sizeof out, NULL, peer.addr, 0, key, &ops[2]));
    MUST(fi_read(me->ep, in[1], MIB, NULL, peer.addr, 0, key, &ops[3]));
    pump_ms(me, 2);
    return peer;
}

SCENARIO(faults) {
    struct node *me = open_node((struct setup){0});
    double killed[TRIES], cancelled[TRIES];
    for (int try = 0; try < 2 * TRIES; try++) {
        struct op ops[OPEN] = {0};
        struct peer peer = strand(me, ops);
        double start = now();
        if (try % 2) kill(peer.pid, SIGKILL);
        else for (int i = 0; i < OPEN; i++) MUST(fi_cancel(&me->ep->fid, &ops[i]));
        for (int i = 0; i < OPEN; i++) CHECK(await(me, &ops[i]));
        (try % 2 ? killed : cancelled)[try / 2] = now() - start;
        kill_peer(&peer);
    }
    report_times("from a kill until four operations have ended", killed);
    report_times("cancelling four operations", cancelled);
}

SCENARIO(idle_endpoints) {
    limit_descriptors(SIZE_MAX);
    struct node *me = open_node((struct setup){0});
    double before = resident_kib();
    for (int i = 0; i < CROWD; i++) add_endpoint(me, (char[FI_NAME_MAX]){0});
    pump_ms(me, 10);
    printf("%-4s %-44s %9.1f KiB\n", paths, "an idle endpoint", (resident_kib() - before) / CROWD);
}

/* Enough to touch every page of both rings. */
enum { EXCHANGES = 200 };

static void talk_and_fall_quiet(struct node *me, struct peer *parent) {
    hear(NULL, parent);
    for (int i = 0; i < CROWD; i++) {
        char name[FI_NAME_MAX];
        struct node own = *me;
        own.ep = add_endpoint(me, name);
        send_now(&own, parent->addr, name, sizeof name, 1);
        for (int k = 0; k < EXCHANGES; k++) POST(me, fi_tinject(own.ep, &k, sizeof k, parent->addr, 2));
        for (int k = 0; k < EXCHANGES; k++) receive_now(&own, parent->addr, &(int){0}, sizeof k, 2);
    }
    hear(NULL, parent), _exit(0);
}

static double time_polls(struct node *node) {
    struct fi_cq_tagged_entry entry;
    double start = now();
    for (int i = 0; i < 20000; i++) EXPECT(fi_cq_read(node->cq, &entry, 1), -FI_EAGAIN);
    return now() - start;
}

static double time_ping_pong(struct node *node, struct peer *peer) {
    double start = 0;
    resume_peer(peer);
    for (int i = -500; i < 1000; i++) {
        if (!i) start = now();
        send_now(node, peer->addr, &i, sizeof i, ECHO_TAG), receive_now(node, peer->addr, &(int){0}, sizeof i, ECHO_TAG);
    }
    double elapsed = now() - start;
    return stop_peer(peer), elapsed;
}

static void answer(struct node *me, struct peer *parent) {
    for (int word;;) receive_now(me, parent->addr, &word, sizeof word, ECHO_TAG), send_now(me, parent->addr, &word, sizeof word, ECHO_TAG);
}

SCENARIO(many_peers) {
    limit_descriptors(SIZE_MAX);
    struct node *lonely = open_node((struct setup){0}), *busy = open_node((struct setup){0});
    struct peer partners[2], crowds[CROWDS];
    for (int i = 0; i < 2; i++) {
        partners[i] = start(i ? busy : lonely, answer, (struct setup){0});
        time_ping_pong(i ? busy : lonely, &partners[i]);
    }
    for (int i = 0; i < CROWDS; i++) crowds[i] = start(busy, talk_and_fall_quiet, (struct setup){0});
    double before = resident_kib();
    for (int i = 0; i < CROWDS * CROWD; i++) {
        char name[FI_NAME_MAX];
        if (i % CROWD == 0) tell(&crowds[i / CROWD]);
        receive_now(busy, FI_ADDR_UNSPEC, name, sizeof name, 1);
        fi_addr_t addr = insert(busy, name);
        for (int k = 0; k < EXCHANGES; k++) receive_now(busy, addr, &(int){0}, sizeof k, 2);
        for (int k = 0; k < EXCHANGES; k++) POST(busy, fi_tinject(busy->ep, &k, sizeof k, addr, 2));
    }
    pump_ms(busy, 2000);
    printf("%-4s %-44s %9.1f KiB\n", paths, "a quiet peer", (resident_kib() - before) / (CROWDS * CROWD));

    double polls[TRIES], trips[TRIES];
    for (int try = 0; try < TRIES; try++) {
        trips[try] = time_ping_pong(busy, &partners[1]) / time_ping_pong(lonely, &partners[0]);
        polls[try] = time_polls(busy) / time_polls(lonely);
    }
    printf("%-4s %-44s %9.2f times\n", paths, "an empty poll, 2,001 peers against one", median(polls));
    printf("%-4s %-44s %9.2f times\n", paths, "a ping-pong, 2,001 peers against one", median(trips));
    for (int i = 0; i < CROWDS; i++) kill_peer(&crowds[i]);
    kill_peer(&partners[0]), kill_peer(&partners[1]);
}
