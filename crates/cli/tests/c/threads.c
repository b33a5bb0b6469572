/* Threads that overlap under FI_THREAD_DOMAIN, and signals that end a wait. */
#include "harness.h"
#include <pthread.h>
#include <stdatomic.h>

static struct node *common;
static atomic_bool done;

static pthread_t spawn(void *(*run)(void *), void *argument) {
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, run, argument));
    return thread;
}

enum { TALKERS = 3, WORDS = 20000 };
static atomic_long entries_read;

static void read_some(void) {
    long count = fi_cq_read(common->cq, (struct fi_cq_tagged_entry[4]){0}, 4);
    if (count != -FI_EAGAIN) CHECK(count > 0), entries_read += count;
}

static void *talk_to_self(void *received) {
    for (long i = 0, result; i < scaled(WORDS); i++) {
        while ((result = fi_trecv(common->ep, (long *)received + i, sizeof i, NULL, 0, (uintptr_t)received, 0, NULL)) == -FI_EAGAIN) read_some();
        MUST(result);
        while ((result = fi_tinject(common->ep, &i, sizeof i, 0, (uintptr_t)received)) == -FI_EAGAIN) read_some();
        MUST(result), read_some();
        /* Lets another thread run alone for long enough to do without the mutex. */
        if (i % 4000 == 0) pause_ms(5);
    }
    for (double limit = now() + patience; entries_read < TALKERS * scaled(WORDS); CHECK(now() < limit)) read_some();
    return NULL;
}

SCENARIO(data_calls_that_overlap_take_turns) {
    static long received[TALKERS][WORDS];
    pthread_t threads[TALKERS];
    common = open_node((struct setup){.threading = FI_THREAD_DOMAIN});
    EXPECT(insert(common, common->name), 0);
    warm_between(common, 0, common, 0);
    for (int i = 1; i < TALKERS; i++) threads[i] = spawn(talk_to_self, received[i]);
    talk_to_self(received[0]);
    for (int i = 1; i < TALKERS; i++) MUST(pthread_join(threads[i], NULL));
    for (int talker = 0; talker < TALKERS; talker++)
        for (int i = 0; i < scaled(WORDS); i++) EXPECT(received[talker][i], i);
    close_node(common);
}

static struct fid_mr *region;

static void *remove_and_close(void *address) {
    usleep(100);
    MUST(fi_av_remove(common->av, address, 1, 0));
    MUST(fi_close(&region->fid));
    done = true;
    return NULL;
}

/* If the second thread's calls missed the endpoint, it would keep the old peer, or the closed region. */
SCENARIO(control_calls_reach_an_endpoint_that_another_thread_polls) {
    common = open_node((struct setup){.threading = FI_THREAD_DOMAIN});
    struct node *others[] = {open_node((struct setup){0}), open_node((struct setup){0})};
    fi_addr_t back[] = {insert(others[0], common->name), insert(others[1], common->name)};
    for (int round = 0; round < 100; round++) {
        struct node *other = others[round % 2];
        struct op received = {0}, served = {0}, denied = {0};
        struct window window;
        long word = round;
        fi_addr_t address = insert(common, other->name);
        if (round < 2) warm_between(common, address, other, back[round]);
        region = expose(common, &word, sizeof word, FI_REMOTE_WRITE, &window);
        MUST(fi_trecv(other->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, round, 0, &received));
        POST(common, fi_tinject(common->ep, NULL, 0, address, round));
        POST(other, fi_write(other->ep, "written", 8, NULL, back[round % 2], window.base, window.key, &served));
        UNTIL(common, (pump(other), received.endings && served.endings));
        CHECK(!received.entry.err && !served.entry.err);

        done = false;
        pthread_t thread = spawn(remove_and_close, &address);
        while (!done) EXPECT(fi_cq_read(common->cq, NULL, 0), -FI_EAGAIN);
        MUST(pthread_join(thread, NULL));
        POST(other, fi_write(other->ep, "refused", 8, NULL, back[round % 2], window.base, window.key, &denied));
        UNTIL(common, (pump(other), denied.endings));
        EXPECT(denied.entry.err, FI_EKEYREJECTED);
    }
    close_node(common), close_node(others[0]), close_node(others[1]);
}

static void do_nothing(int number) { (void)number; }

static struct fid_eq *events;

static void *read_queue(void *limit) {
    return (void *)fi_cq_sread(common->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, (long)limit);
}

static void *read_events(void *limit) { return (void *)fi_eq_sread(events, &(uint32_t){0}, (char[64]){0}, 64, (long)limit, 0); }

static void *await_counter(void *limit) { return (void *)(long)fi_cntr_wait(common->remote, 1, (long)limit); }

/* A signal that comes before the thread sleeps ends nothing, so they are sent until one does. */
static long interrupt(pthread_t thread) {
    void *result;
    for (double limit = now() + patience; pthread_tryjoin_np(thread, &result); CHECK(now() < limit))
        pthread_kill(thread, SIGUSR1), pause_ms(2);
    return (long)result;
}

SCENARIO(a_signal_ends_the_wait_of_its_own_thread) {
    void *(*waits[])(void *) = {read_queue, read_events, await_counter};
    common = open_node((struct setup){.wait = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE, .counters = true});
    MUST(fi_eq_open(common->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    for (int restarts = 0; restarts < 2; restarts++) {
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = restarts ? SA_RESTART : 0}, NULL);
        for (size_t i = 0; i < COUNT(waits); i++) {
            pthread_t first = spawn(waits[i], (void *)-1L);
            pause_ms(20);
            /* These sleep behind the first. */
            EXPECT(interrupt(spawn(waits[i], (void *)-1L)), -FI_EINTR);
            EXPECT(interrupt(spawn(waits[i], (void *)600000L)), -FI_EINTR);
            CHECK(pthread_tryjoin_np(first, NULL));
            EXPECT(interrupt(first), -FI_EINTR);
        }
    }
    MUST(fi_close(&events->fid));
    close_node(common);
}
