/* Blocking, automatic progress and threads. */
#include "harness.h"
#include <pthread.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/resource.h>

enum { ROUNDS = 300 };

/* Pauses of every length around the point where a waiter stops spinning. */
static void send_at_odd_moments(struct node *me, struct peer *parent) {
    char *out = pages(2 * MIB);
    for (unsigned i = 0, seed = 1; i < ROUNDS; i++) {
        for (double until = now() + rand_r(&seed) % 200 / 1e6; now() < until;) {}
        send_now(me, parent->addr, out, i % 10 ? 8 : 2 * MIB, 1);
        receive_now(me, parent->addr, out, 2 * MIB, 2);
    }
    hear(NULL, parent);
}

static void exchange(struct node *me, struct peer *peer, void (*wait_for_one)(struct node *)) {
    char *bytes = pages(2 * MIB);
    for (int i = 0; i < ROUNDS; i++) {
        MUST(fi_trecv(me->ep, bytes, 2 * MIB, NULL, peer->addr, 1, 0, NULL));
        wait_for_one(me);
        MUST(fi_tsend(me->ep, bytes, i % 7 ? 8 : 2 * MIB, NULL, peer->addr, 2, NULL));
        wait_for_one(me);
    }
}

static void by_sread(struct node *me) { EXPECT(fi_cq_sread(me->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), 1); }

static long times_woken(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

SCENARIO(sread_sleeps_and_misses_nothing) {
    struct node *me = open_node((struct setup){.wait = FI_WAIT_UNSPEC});
    struct peer peer = start(me, send_at_odd_moments, (struct setup){0});
    struct fi_cq_tagged_entry entry;
    exchange(me, &peer, by_sread);
    long woken = times_woken();
    double start = now();
    EXPECT(fi_cq_sread(me->cq, &entry, 1, NULL, 300), -FI_EAGAIN);
    woken = times_woken() - woken;
    CHECK(now() - start >= 0.3 && woken >= 1 && woken <= 5);

    struct op watch = {0};
    MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 1, 0, &watch));
    kill_peer(&peer);
    EXPECT(fi_cq_sread(me->cq, &entry, 1, NULL, -1), -FI_EAVAIL);
    CHECK(await(me, &watch));
    close_node(me);
}

/* Enough for a link to be read directly, and no longer watched by the kernel. */
static void chat(struct node *me, struct peer *peer) {
    for (int i = 0; i < ROUNDS; i++) check_echo(me, peer, 8);
}

static void speak_when_told(struct node *me, struct peer *parent) {
    hear(me, parent);
    send_now(me, parent->addr, "now", 4, 1);
    hear(me, parent);
}

SCENARIO(a_busy_link_hides_no_other_peer_and_not_its_own_end) {
    struct node *me = open_node((struct setup){.wait = FI_WAIT_UNSPEC});
    struct peer busy = start(me, echo, (struct setup){0}), other = start(me, speak_when_told, (struct setup){0});
    struct op spoken = {0}, watch = {0};
    char word[4];
    MUST(fi_trecv(me->ep, word, sizeof word, NULL, other.addr, 1, 0, &spoken));
    chat(me, &busy);
    tell(&other);
    for (double limit = now() + patience; !spoken.endings; CHECK(now() < limit)) check_echo(me, &busy, 8);
    MUST(await(me, &spoken));
    tell(&other), finish(me, &other);

    chat(me, &busy);
    MUST(fi_trecv(me->ep, NULL, 0, NULL, busy.addr, 1, 0, &watch));
    kill_peer(&busy);
    EXPECT(fi_cq_sread(me->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, patience * 1000), -FI_EAVAIL);
    CHECK(await(me, &watch));
    close_node(me);
}

static int poller;

static void watch_descriptor(struct node *me) {
    int descriptor;
    MUST(fi_control(&me->cq->fid, FI_GETWAIT, &descriptor));
    MUST(epoll_ctl(poller = epoll_create(1), EPOLL_CTL_ADD, descriptor, &(struct epoll_event){.events = EPOLLIN}));
}

/* Returns whether the descriptor was ready in time. */
static bool sleep_on_descriptor(struct node *me, int milliseconds) {
    int result = fi_trywait(me->fabric, (struct fid *[]){&me->cq->fid}, 1);
    CHECK(!result || result == -FI_EAGAIN);
    return result || epoll_wait(poller, &(struct epoll_event){0}, 1, milliseconds);
}

static void by_descriptor(struct node *me) {
    do CHECK(sleep_on_descriptor(me, patience * 1000));
    while (fi_cq_read(me->cq, &(struct fi_cq_tagged_entry){0}, 1) != 1);
}

SCENARIO(the_wait_descriptor_is_ready_just_when_there_is_work) {
    struct node *me = open_node((struct setup){.wait = FI_WAIT_FD});
    struct peer peer = start(me, send_at_odd_moments, (struct setup){0});
    int needless = 0;
    watch_descriptor(me);
    exchange(me, &peer, by_descriptor);
    while (sleep_on_descriptor(me, 1100)) CHECK(!pump(me) && ++needless < 8);
    tell(&peer), finish(me, &peer), close_node(me);
}

static void echo_and_then_speak(struct node *me, struct peer *parent) { echo(me, parent), speak_when_told(me, parent); }

SCENARIO(a_link_that_has_been_busy_wakes_a_sleeper_for_a_few_bytes) {
    struct node *me = open_node((struct setup){.wait = FI_WAIT_FD});
    struct peer peer = start(me, echo_and_then_speak, (struct setup){0});
    char word[4];
    watch_descriptor(me);
    MUST(fi_trecv(me->ep, word, sizeof word, NULL, peer.addr, 1, 0, NULL));
    chat(me, &peer), tell(&peer);
    /* Until the link's timers have run out, they would wake us anyway. */
    while (sleep_on_descriptor(me, 1100)) CHECK(!pump(me));
    tell(&peer), by_descriptor(me);
    tell(&peer), finish(me, &peer), close_node(me);
}

static void *block_on_queue(void *node) {
    return (void *)fi_cq_sread(((struct node *)node)->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1);
}

static void *block_on_counter(void *node) { return (void *)(long)fi_cntr_wait(((struct node *)node)->remote, 1, -1); }

static long joined(pthread_t thread) {
    void *result;
    MUST(pthread_join(thread, &result));
    return (long)result;
}

SCENARIO(another_thread_can_end_a_wait) {
    struct node *me = open_node((struct setup){.wait = FI_WAIT_FD, .threading = FI_THREAD_SAFE, .counters = true});
    fi_addr_t self = insert(me, me->name);
    warm_between(me, self, me, self);
    for (int round = 0; round < 100; round++) {
        pthread_t threads[4];
        MUST(pthread_create(&threads[0], NULL, block_on_queue, me));
        usleep(round * 3);
        MUST(fi_cq_signal(me->cq));
        EXPECT(joined(threads[0]), -FI_EAGAIN);

        /* One message gives two entries, and wakes all who wait for the counter. */
        MUST(fi_cntr_set(me->remote, 0));
        for (int i = 0; i < 4; i++) MUST(pthread_create(&threads[i], NULL, i < 2 ? block_on_queue : block_on_counter, me));
        usleep(round * 5);
        MUST(fi_send(me->ep, NULL, 0, NULL, self, NULL));
        MUST(fi_recv(me->ep, NULL, 0, NULL, self, NULL));
        for (int i = 0; i < 4; i++) EXPECT(joined(threads[i]), i < 2);
    }
    close_node(me);
}

static void lend_and_never_call(struct node *me, struct peer *parent) {
    struct window window;
    char *region = patterned(8 * MIB, 1);
    struct fid_mr *mr = expose(me, region, 8 * MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
    pump(me);
    put(parent, &window, sizeof window), hear(NULL, parent);
    MUST(fi_close(&mr->fid));
    CHECK(has_pattern(region, 8 * MIB, 2));
}

SCENARIO(automatic_progress_serves_a_passive_target) {
    struct node *me = open_node((struct setup){0});
    for (int forced = 0; forced < 2; forced++) {
        if (forced) setenv("RIPSTOP_PROGRESS", "auto", 1);
        struct peer peer = start(me, lend_and_never_call, (struct setup){.progress = forced ? FI_PROGRESS_MANUAL : FI_PROGRESS_AUTO});
        uint64_t key = borrow(me, &peer).key;
        struct op read = {0}, written = {0};
        char *in = pages(8 * MIB);
        MUST(fi_read(me->ep, in, 8 * MIB, NULL, peer.addr, 0, key, &read));
        CHECK(!await(me, &read) && has_pattern(in, 8 * MIB, 1));
        pause_ms(20);
        MUST(fi_write(me->ep, patterned(8 * MIB, 2), 8 * MIB, NULL, peer.addr, 0, key, &written));
        MUST(await(me, &written));
        tell(&peer), finish(me, &peer);
    }
    close_node(me);
}

static struct node *common;
static atomic_int threads_left, entries_read;
enum { SENDERS = 2, SENDS = 3000 };

static void *open_and_close(void *none) {
    while (threads_left) close_node(open_node((struct setup){0}));
    return none;
}

/* Grows the address vector, and takes out and puts back addresses, regions and endpoints that are being polled. */
static void *churn(void *busy_name) {
    struct sockaddr_in unused = *(struct sockaddr_in *)common->name;
    for (int i = 0; threads_left; i++) {
        char name[FI_NAME_MAX];
        struct window window;
        unused.sin_addr.s_addr = htonl(INADDR_LOOPBACK + 1 + i % 60000);
        insert(common, &unused);
        fi_addr_t busy = insert(common, busy_name);
        MUST(fi_av_remove(common->av, &busy, 1, 0));
        MUST(fi_close(&expose(common, name, 8, FI_REMOTE_READ, &window)->fid));
        if (i % 50 == 0) MUST(fi_close(&add_endpoint(common, name)->fid));
    }
    return NULL;
}

static void read_some(void) {
    long count = fi_cq_read(common->cq, (struct fi_cq_tagged_entry[4]){0}, 4);
    if (count != -FI_EAGAIN) CHECK(count > 0), entries_read += count;
}

static void *send_to_self(void *received) {
    for (long i = 0, result; i < SENDS; i++) {
        MUST(fi_trecv(common->ep, (long *)received + i, sizeof i, NULL, 0, (uintptr_t)received, 0, NULL));
        while ((result = fi_tinject(common->ep, &i, sizeof i, 0, (uintptr_t)received)) == -FI_EAGAIN) {}
        MUST(result), read_some();
    }
    while (entries_read < SENDERS * SENDS) read_some();
    threads_left--;
    return NULL;
}

static void chatter(struct node *me, struct peer *parent) {
    for (int i = 0; i < 5000 && !has_spoken(parent); i++) POST(me, fi_tinject(me->ep, NULL, 0, parent->addr, 0));
    hear(me, parent);
}

SCENARIO(threads_share_every_object) {
    static long received[SENDERS][SENDS];
    pthread_t threads[SENDERS + 3];
    common = open_node((struct setup){.threading = FI_THREAD_SAFE});
    EXPECT(insert(common, common->name), 0);
    warm_between(common, 0, common, 0);
    struct peer busy = start(common, chatter, (struct setup){0});
    MUST(fi_av_remove(common->av, &busy.addr, 1, 0));
    threads_left = SENDERS;
    for (int i = 0; i < SENDERS; i++) MUST(pthread_create(&threads[i], NULL, send_to_self, received[i]));
    for (int i = 0; i < 3; i++) MUST(pthread_create(&threads[SENDERS + i], NULL, i ? open_and_close : churn, busy.name));
    for (size_t i = 0; i < COUNT(threads); i++) joined(threads[i]);
    for (int i = 0; i < SENDERS * SENDS; i++) EXPECT(received[i / SENDS][i % SENDS], i % SENDS);
    tell(&busy), finish(common, &busy), close_node(common);
}
