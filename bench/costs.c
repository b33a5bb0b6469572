/* What a fault and a peer cost. It uses the scenarios' harness; bench/costs builds and runs it. */
#include "harness.h"
#include <pthread.h>
#include <sched.h>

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
    double before = resident_kib(), heap_before = heap_in_use();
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
    printf("%-4s %-44s %9.1f KiB\n", paths, "of that, heap in use", (heap_in_use() - heap_before) / KIB / (CROWDS * CROWD));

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

static void pin(int core) {
    cpu_set_t only = {0};
    CPU_SET(core, &only);
    MUST(sched_setaffinity(0, sizeof only, &only));
}

enum { WINDOW = 64 };

/* Answers each message, which says how many more come before the answer is due. */
static void answer_windows(struct node *me, struct peer *parent) {
    pin(1);
    for (long more;;) {
        receive_now(me, parent->addr, &more, sizeof more, 1);
        struct op ops[WINDOW];
        for (long i = 0; i < more; i++) ops[i].endings = 0, MUST(fi_trecv(me->ep, NULL, 0, NULL, parent->addr, 2, 0, &ops[i]));
        if (more) await(me, &ops[more - 1]);
        POST(me, fi_tinject(me->ep, &more, sizeof more, parent->addr, 1));
    }
}

static double time_windows(struct node *node, struct peer *peer, long more) {
    double start = 0;
    resume_peer(peer);
    for (int round = -2000; round < 4000; round++) {
        if (!round) start = now();
        POST(node, fi_tinject(node->ep, &more, sizeof more, peer->addr, 1));
        for (long i = 0; i < more; i++) POST(node, fi_tinject(node->ep, NULL, 0, peer->addr, 2));
        receive_now(node, peer->addr, &(long){0}, sizeof more, 1);
    }
    double elapsed = now() - start;
    return stop_peer(peer), elapsed;
}

SCENARIO(every_transport) {
    struct node *nodes[2];
    struct peer partners[2];
    for (int all = 0; all < 2; all++) {
        if (all) unsetenv("RIPSTOP_TRANSPORTS");
        nodes[all] = open_node((struct setup){0});
        partners[all] = start(nodes[all], answer_windows, (struct setup){0});
        stop_peer(&partners[all]);
    }
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    struct peer remote = start(nodes[1], echo, (struct setup){0});
    check_echo(nodes[1], &remote, 8), stop_peer(&remote), pin(0);
    double trips[TRIES], streams[TRIES];
    for (int try = 0; try < TRIES; try++) {
        trips[try] = time_windows(nodes[1], &partners[1], 0) / time_windows(nodes[0], &partners[0], 0);
        streams[try] = time_windows(nodes[1], &partners[1], WINDOW) / time_windows(nodes[0], &partners[0], WINDOW);
    }
    printf("%-4s %-44s %9.2f times\n", paths, "a ping-pong, with a quiet TCP peer too", median(trips));
    printf("%-4s %-44s %9.2f times\n", paths, "a stream, with a quiet TCP peer too", median(streams));
    kill_peer(&remote), kill_peer(&partners[0]), kill_peer(&partners[1]);
}

struct worker {
    struct node node;
    fi_addr_t self;
    int core;
    double elapsed;
};

static void *talk_to_self(void *argument) {
    struct worker *worker = argument;
    struct fi_cq_tagged_entry entry;
    pin(worker->core);
    double start = now();
    for (long i = 0, word; i < 50000; i++) {
        MUST(fi_trecv(worker->node.ep, &word, sizeof word, NULL, worker->self, 1, 0, NULL));
        POST(&worker->node, fi_tinject(worker->node.ep, &i, sizeof i, worker->self, 1));
        while (fi_cq_read(worker->node.cq, &entry, 1) != 1) {}
        EXPECT(word, i);
    }
    return worker->elapsed = now() - start, NULL;
}

SCENARIO(two_threads) {
    struct node *shared = open_node((struct setup){.threading = FI_THREAD_SAFE});
    struct worker workers[2] = {{*shared, .core = 0}, {*shared, .core = 1}};
    for (int i = 0; i < 2; i++) {
        struct node *own = &workers[i].node;
        MUST(fi_cq_open(own->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &own->cq, NULL));
        own->ep = add_endpoint(own, own->name), workers[i].self = insert(own, own->name);
    }
    double ratios[TRIES];
    for (int try = 0; try < TRIES; try++) {
        pthread_t other;
        talk_to_self(&workers[0]);
        double alone = workers[0].elapsed;
        MUST(pthread_create(&other, NULL, talk_to_self, &workers[1]));
        talk_to_self(&workers[0]), pthread_join(other, NULL);
        ratios[try] = workers[0].elapsed / alone;
    }
    printf("%-4s %-44s %9.2f times\n", paths, "a message, with another thread in the domain", median(ratios));
}
