/* How much of an exchange is hidden behind a pause, and how soon a peer that is away answers.
 * It uses the scenarios' harness; bench/costs builds and runs it. */
#include "harness.h"

enum { TRIES = 51, LENGTH = 4 * MIB, TAG = 1 };

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(double *samples) { return qsort(samples, TRIES, sizeof *samples, ascending), samples[TRIES / 2]; }

/* The seconds from the posts to both endings. `pause` becomes what the sleep between them really took. */
static double exchange(struct node *me, struct peer *peer, double *pause) {
    static char *out, *in;
    struct op sent = {0}, received = {0};
    if (!out) out = patterned(LENGTH, 1), in = pages(LENGTH);
    in[0] = ~out[0], in[LENGTH - 1] = ~out[LENGTH - 1];
    send_now(me, peer->addr, NULL, 0, 0), receive_now(me, peer->addr, NULL, 0, 0);
    double start = now();
    MUST(fi_trecv(me->ep, in, LENGTH, NULL, peer->addr, TAG, 0, &received));
    MUST(fi_tsend(me->ep, out, LENGTH, NULL, peer->addr, TAG, &sent));
    if (*pause) {
        double asleep = now();
        usleep(*pause * 1e6);
        *pause = now() - asleep;
    }
    CHECK(!await(me, &sent) && !await(me, &received));
    CHECK(in[0] == out[0] && in[LENGTH - 1] == out[LENGTH - 1]);
    return now() - start;
}

/* Both sides sleep for as long as the exchange takes by itself. A sleep leaves the cores free, as computing
 * would with a core to spare. */
static double hidden_share(struct node *me, struct peer *peer) {
    double alone[TRIES], exposed[TRIES];
    for (int try = 0; try < TRIES; try++) alone[try] = exchange(me, peer, &(double){0});
    double transfer = median(alone);
    for (int try = 0; try < TRIES; try++) {
        double pause = transfer, whole = exchange(me, peer, &pause);
        exposed[try] = whole - pause;
    }
    return 1 - median(exposed) / transfer;
}

static void partner(struct node *me, struct peer *parent) { hidden_share(me, parent), hear(me, parent); }

SCENARIO(overlap) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, partner, (struct setup){0});
    printf("%-4s %-44s %9.0f %%\n", paths, "hidden of a 4 MiB exchange", 100 * hidden_share(me, &peer));
    tell(&peer), finish(me, &peer);
}

static void poll_and_leave(struct node *me, struct peer *parent) {
    struct window window;
    struct fid_mr *mr = expose(me, pages(8), 8, FI_REMOTE_READ, &window);
    put(parent, &window, sizeof window);
    for (int try = 0; try < TRIES; try++) greet(me, parent), tell(parent), hear(NULL, parent);
    MUST(fi_close(&mr->fid));
}

SCENARIO(absence) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, poll_and_leave, (struct setup){0});
    uint64_t key = borrow(me, &peer).key, word;
    double waits[2][TRIES];
    for (int try = 0; try < TRIES; try++) {
        greet(me, &peer), hear(NULL, &peer);
        for (int later = 0; later < 2; later++) {
            struct op read = {0};
            pause_ms(20 * later);
            double start = now();
            MUST(fi_read(me->ep, &word, sizeof word, NULL, peer.addr, 0, key, &read));
            MUST(await(me, &read));
            waits[later][try] = now() - start;
        }
        tell(&peer);
    }
    for (int later = 0; later < 2; later++) {
        double middle = median(waits[later]);
        const char *what = later ? "a read from a program that left 20 ms ago" : "a read from a program that has just left";
        printf("%-4s %-44s %9.3f ms (worst %.3f)\n", paths, what, middle * 1e3, waits[later][TRIES - 1] * 1e3);
    }
    finish(me, &peer);
}
