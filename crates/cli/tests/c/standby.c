/* Programs that stop calling the library, and peers that must not notice. */
#include "harness.h"
#include <glob.h>
#include <sys/time.h>

enum { TAG = 1 };

/* How often the standby thread has gone to sleep, or -1 if there is none. */
static long standby_sleeps(void) {
    long sleeps = -1;
    glob_t threads;
    MUST(glob("/proc/self/task/*/status", 0, NULL, &threads));
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        FILE *status = fopen(threads.gl_pathv[i], "r");
        char line[256];
        bool is_standby = status && fgets(line, sizeof line, status) && strstr(line, "ripstop-standby");
        while (is_standby && fgets(line, sizeof line, status)) sscanf(line, "voluntary_ctxt_switches: %ld", &sleeps);
        if (status) fclose(status);
    }
    globfree(&threads);
    return sleeps;
}

static void lend_and_compute(struct node *me, struct peer *parent) {
    struct window window;
    uint64_t *region = patterned(LARGE, 1);
    struct fid_mr *mr = expose(me, region, LARGE, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
    put(parent, &window, sizeof window), hear(NULL, parent);
    /* The second time it leaves in the middle of brisk traffic. */
    greet(me, parent), hear(NULL, parent);
    EXPECT(region[0], 2);
    MUST(fi_close(&mr->fid));
}

SCENARIO(a_computing_target_serves_handshakes_reads_writes_and_atomics) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lend_and_compute, (struct setup){0});
    uint64_t key = borrow(me, &peer).key, one = 1, before;
    char *in = pages(LARGE);
    for (uint64_t round = 0; round < 2; round++) {
        struct op read = {0}, written = {0}, added = {0}, delivered = {0};
        MUST(fi_write(me->ep, patterned(LARGE, 2 + round), LARGE, NULL, peer.addr, 0, key, &written));
        MUST(await(me, &written));
        pause_ms(30);
        MUST(fi_read(me->ep, in, LARGE, NULL, peer.addr, 0, key, &read));
        CHECK(!await(me, &read) && has_pattern(in, LARGE, 2 + round));
        MUST(fi_inject_write(me->ep, &round, sizeof round, peer.addr, 0, key));
        MUST(fi_fetch_atomic(me->ep, &one, 1, NULL, &before, NULL, peer.addr, 0, key, FI_UINT64, FI_SUM, &added));
        CHECK(!await(me, &added) && before == round);
        struct fi_msg_tagged empty = {.addr = peer.addr, .tag = TAG, .context = &delivered};
        MUST(fi_tsendmsg(me->ep, &empty, FI_COMPLETION | FI_DELIVERY_COMPLETE));
        MUST(await(me, &delivered));
        tell(&peer);
        if (!round) greet(me, &peer);
    }
    finish(me, &peer), close_node(me);
}

static void post_and_compute(struct node *me, struct peer *parent) {
    struct op sent = {0}, received = {0};
    char *in = pages(8 * MIB);
    greet(me, parent);
    MUST(fi_trecv(me->ep, in, 8 * MIB, NULL, parent->addr, TAG, 0, &received));
    MUST(fi_tsend(me->ep, patterned(8 * MIB, 1), 8 * MIB, NULL, parent->addr, TAG, &sent));
    tell(parent);
    /* The whole exchange is over before the next call. */
    for (double limit = now() + patience; !has_pattern(in, 8 * MIB, 2); pause_ms(1)) CHECK(now() < limit);
    hear(NULL, parent);
    CHECK(!await(me, &sent) && !await(me, &received));
}

SCENARIO(long_messages_move_while_both_programs_compute) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, post_and_compute, (struct setup){0});
    struct op sent = {0}, received = {0};
    char *in = pages(8 * MIB);
    greet(me, &peer), hear(NULL, &peer), pause_ms(30);
    MUST(fi_trecv(me->ep, in, 8 * MIB, NULL, peer.addr, TAG, 0, &received));
    MUST(fi_tsend(me->ep, patterned(8 * MIB, 2), 8 * MIB, NULL, peer.addr, TAG, &sent));
    for (double limit = now() + patience; !has_pattern(in, 8 * MIB, 1); pause_ms(1)) CHECK(now() < limit);
    tell(&peer), finish(NULL, &peer);
    CHECK(!await(me, &sent) && !await(me, &received));
    close_node(me);
}

static void do_nothing(int number) { (void)number; }

static void wait_in_vain_and_compute(struct node *me, struct peer *parent) {
    struct window window;
    struct fi_cq_tagged_entry entry;
    struct fid_mr *mr = expose(me, patterned(8, 1), 8, FI_REMOTE_READ, &window);
    EXPECT(fi_cq_sread(me->cq, &entry, 1, NULL, 50), -FI_EAGAIN);
    put(parent, &window, sizeof window), hear(NULL, parent);
    signal(SIGALRM, do_nothing);
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, 50000}, {0, 50000}}, NULL));
    EXPECT(fi_cq_sread(me->cq, &entry, 1, NULL, -1), -FI_EINTR);
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
    put(parent, &window, sizeof window), hear(NULL, parent);
    MUST(fi_close(&mr->fid));
}

SCENARIO(a_program_is_served_after_a_timeout_or_a_signal_has_ended_its_wait) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, wait_in_vain_and_compute, (struct setup){.wait = FI_WAIT_UNSPEC});
    for (int round = 0; round < 2; round++) {
        struct op read = {0};
        char in[8] = "";
        MUST(fi_read(me->ep, in, sizeof in, NULL, peer.addr, 0, borrow(me, &peer).key, &read));
        CHECK(!await(me, &read) && has_pattern(in, sizeof in, 1));
        tell(&peer);
    }
    finish(me, &peer), close_node(me);
}

enum { FLOOD = 1100000 };
static long written;

static void count_write(const struct fi_cq_err_entry *entry) { EXPECT(entry->err, 0), written++; }

/* There are more than a queue holds. */
static void write_with_data(struct node *me, struct peer *parent) {
    uint64_t key = borrow(me, parent).key;
    for (int i = 0; i < FLOOD; i++) MUST(fi_inject_writedata(me->ep, &i, sizeof i, i, parent->addr, 0, key));
    for (uint64_t ended = -1; ended != fi_cntr_read(me->local); pump_ms(me, 1000)) ended = fi_cntr_read(me->local);
    tell(parent), hear(me, parent);
    EXPECT(me->anonymous.endings, 0);
}

SCENARIO(a_flood_of_writes_with_data_waits_for_a_computing_program) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, write_with_data, (struct setup){.counters = true});
    struct window window;
    struct fid_mr *mr = expose(me, pages(8), 8, FI_REMOTE_WRITE, &window);
    put(&peer, &window, sizeof window), hear(NULL, &peer);
    me->watcher = count_write;
    UNTIL(me, written == FLOOD);
    tell(&peer), finish(me, &peer);
    MUST(fi_close(&mr->fid));
    close_node(me);
}

enum { MESSAGES = 1000, LENGTH = 64 * KIB };

static void send_many(struct node *me, struct peer *parent) {
    static struct op sent[MESSAGES];
    char *out = patterned(LENGTH, 1);
    greet(me, parent);
    for (int i = 0; i < MESSAGES; i++) MUST(fi_tsend(me->ep, out, LENGTH, NULL, parent->addr, TAG, &sent[i]));
    pump_ms(me, 1000), tell(parent);
    for (int i = 0; i < MESSAGES; i++) MUST(await(me, &sent[i]));
}

SCENARIO(a_flood_of_messages_takes_little_of_a_computing_programs_memory) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, send_many, (struct setup){0});
    char *in = pages(LENGTH);
    greet(me, &peer);
    size_t before = heap_in_use();
    hear(NULL, &peer);
    CHECK(heap_in_use() < before + 24 * MIB);
    for (int i = 0; i < MESSAGES; i++) CHECK(receive_now(me, peer.addr, in, LENGTH, TAG) && has_pattern(in, LENGTH, 1));
    finish(me, &peer), close_node(me);
}

static void send_and_close(struct node *me, struct peer *parent) {
    char *out = patterned(LENGTH, 1);
    int sent = 0;
    /* Earns all the credit that a busy link gets. */
    for (int i = 0; i < MESSAGES; i++) send_now(me, parent->addr, out, LENGTH, TAG);
    for (hear(me, parent); sent < MESSAGES; sent++) {
        struct op op = {0};
        MUST(fi_tsend(me->ep, out, LENGTH, NULL, parent->addr, TAG, &op));
        for (double limit = now() + 1; !op.endings && now() < limit;) pump(me);
        if (!op.endings) break;
    }
    close_node(me), put(parent, &sent, sizeof sent), exit(0);
}

SCENARIO(a_computing_program_takes_all_that_a_closing_peer_has_sent) {
    setenv("RIPSTOP_PEER_TIMEOUT", "5", 1);
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, send_and_close, (struct setup){0});
    char *in = pages(LENGTH);
    int sent;
    for (int i = 0; i < MESSAGES; i++) receive_now(me, peer.addr, in, LENGTH, TAG);
    tell(&peer), get(NULL, &peer, &sent, sizeof sent), finish(NULL, &peer);
    for (int i = 0; i < sent; i++) CHECK(receive_now(me, FI_ADDR_UNSPEC, in, LENGTH, TAG) && has_pattern(in, LENGTH, 1));
    close_node(me);
}

/* A link acknowledges what it has received within a few seconds, and then has nothing left to do. */
SCENARIO(a_program_that_computes_with_no_traffic_is_never_woken) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, echo, (struct setup){0});
    struct op waiting = {0};
    check_echo(me, &peer, MIB);
    MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, TAG, 0, &waiting));
    stop_peer(&peer);
    /* More than a ring takes, so that they stay queued. */
    for (int i = 0; i < 1000; i++) MUST(fi_tinject(me->ep, NULL, 0, peer.addr, TAG));
    double limit = now() + patience;
    for (long before = -2; before != standby_sleeps(); pause_ms(2000)) CHECK(now() < limit), before = standby_sleeps();
    CHECK(standby_sleeps() > 0);
    kill_peer(&peer), close_node(me);
}

SCENARIO(manual_progress_leaves_a_computing_program_alone) {
    setenv("RIPSTOP_PROGRESS", " Manual", 1);
    struct node *me = open_node((struct setup){0}), *target = open_node((struct setup){0});
    struct window window;
    struct op written = {0};
    char word[8] = "";
    struct fid_mr *mr = expose(target, word, sizeof word, FI_REMOTE_WRITE, &window);
    MUST(fi_write(me->ep, "written", 8, NULL, insert(me, target->name), 0, window.key, &written));
    pump_ms(me, 100);
    CHECK(!written.endings && !word[0] && standby_sleeps() == -1);
    UNTIL(me, (pump(target), written.endings));
    CHECK(!written.entry.err && !strcmp(word, "written"));
    MUST(fi_close(&mr->fid));
    close_node(me), close_node(target);
}

static volatile char *left_behind;

static void check_left_behind(void) {
    char before = *left_behind;
    pause_ms(100);
    if (*left_behind != before) _exit(1);
}

static void lend_and_exit(struct node *unused, struct peer *parent) {
    /* Handlers run in the opposite order, so this one follows the library's. */
    atexit(check_left_behind);
    struct node *me = open_node((struct setup){0});
    struct window window;
    expose(me, (char *)(left_behind = pages(1)), 1, FI_REMOTE_WRITE, &window);
    swap_names(me, parent), put(parent, &window, sizeof window), hear(unused, parent);
    exit(0);
}

/* A region may have been on the stack of `main`, which exit handlers go on to use. */
SCENARIO(nothing_is_served_once_the_program_has_exited) {
    struct peer peer = start(NULL, lend_and_exit, (struct setup){0});
    struct node *me = open_node((struct setup){0});
    swap_names(me, &peer);
    uint64_t key = borrow(me, &peer).key;
    for (int round = 0, error = 0; !error; round++) {
        struct op written = {0};
        char mark = round;
        MUST(fi_write(me->ep, &mark, 1, NULL, peer.addr, 0, key, &written));
        error = await(me, &written);
        if (!round) CHECK(!error), tell(&peer);
        pause_ms(1);
    }
    finish(me, &peer), close_node(me);
}
