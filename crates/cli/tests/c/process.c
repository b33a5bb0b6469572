/* The ways in which a process ends and forks, and limits that its system sets. */
#include "harness.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static struct peer *reported_to;

static void say_last_words(void) { tell(reported_to); }

static void *outlive_main(void *unused) { return pause_ms(100), tell(reported_to), unused; }

static void leave_main(struct node *none, struct peer *parent) {
    static struct peer kept;
    kept = *parent, reported_to = &kept, atexit(say_last_words);
    struct node *me = open_node((struct setup){.progress = FI_PROGRESS_AUTO});
    fi_addr_t self = insert(me, me->name);
    for (int i = 0; i < 20; i++) POST(me, fi_tinject(me->ep, NULL, 0, self, 1));
    pthread_t other;
    MUST(pthread_create(&other, NULL, outlive_main, none));
    pthread_exit(NULL);
}

SCENARIO(a_process_ends_with_its_own_last_thread) {
    paths = "tcp", setenv("RIPSTOP_TRANSPORTS", paths, 1);
    struct peer peer = start(NULL, leave_main, (struct setup){0});
    finish(NULL, &(struct peer){.pid = peer.pid, .channel = -1});
    /* Its other thread finished, and its exit handler ran. */
    hear(NULL, &peer), hear(NULL, &peer);
}

static void leave(int number) { exit(number - SIGTERM); }

static void write_for_ever(struct node *me, struct peer *parent) {
    struct window window = borrow(me, parent);
    void *out = pages(MIB);
    signal(SIGTERM, leave);
    for (int round = 0;; round++) {
        struct op op = {0};
        POST(me, fi_write(me->ep, out, MIB, NULL, parent->addr, 0, window.key, &op));
        MUST(await(me, &op));
        if (!round) tell(parent);
    }
}

SCENARIO(exit_from_a_signal_handler_does_not_hang) {
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    struct node *me = open_node((struct setup){0});
    struct window window;
    struct fid_mr *mr = expose(me, pages(MIB), MIB, FI_REMOTE_WRITE, &window);
    for (int round = 0; round < 40; round++) {
        struct peer peer = start(me, write_for_ever, (struct setup){0});
        put(&peer, &window, sizeof window), hear(me, &peer), pump_ms(me, 1 + round % 5);
        MUST(kill(peer.pid, SIGTERM));
        finish(me, &peer);
    }
    MUST(fi_close(&mr->fid)), close_node(me);
}

/* Takes credit for far more than the sockets hold, then spends it on a peer that has stopped reading. */
static void fill_and_exit(struct node *none, struct peer *parent) {
    struct node *me = open_node((struct setup){0});
    struct peer other = {.channel = parent->channel};
    void *bytes = pages(MIB);
    static struct op sends[64], receives[COUNT(sends)];
    swap_names(me, &other);
    for (int round = 0; round < 4; round++) {
        for (size_t i = 0; i < COUNT(sends); i++) {
            sends[i] = receives[i] = (struct op){0};
            POST(me, fi_trecv(me->ep, bytes, MIB, NULL, other.addr, 1, 0, &receives[i]));
            POST(me, fi_tsend(me->ep, bytes, MIB, NULL, other.addr, 1, &sends[i]));
        }
        for (size_t i = 0; i < COUNT(sends); i++) CHECK(!await(me, &sends[i]) && !await(me, &receives[i]));
        /* Left to itself, a receive buffer may grow to hold it all. */
        for (int fd = 3; fd < 64; fd++) setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){128 * KIB}, sizeof(int));
    }
    tell(&other), hear(me, &other), tell(&other), hear(none, &other);
    for (int i = 0; i < 8000; i++) MUST(fi_tsend(me->ep, bytes, 4 * KIB, NULL, other.addr, 2, NULL));
    tell(&other), hear(none, &other);
}

static void pair_up_and_exit(struct node *none, struct peer *parent) {
    struct peer other = start(none, fill_and_exit, (struct setup){0});
    fill_and_exit(none, &other), (void)parent;
}

SCENARIO(two_processes_that_exit_with_full_sockets_do_not_wait_for_each_other) {
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1), setenv("RIPSTOP_PEER_TIMEOUT", "600", 1);
    struct peer peer = start(NULL, pair_up_and_exit, (struct setup){0});
    finish(NULL, &peer);
}

enum { STOPPED = 8, TIMEOUT = 2 };

static void owe_everybody_and_exit(struct node *me, struct peer *parent) {
    static char bytes[4 * KIB], names[STOPPED][FI_NAME_MAX];
    fi_addr_t peers[STOPPED];
    get(NULL, parent, names, sizeof names);
    for (int i = 0; i < STOPPED; i++) send_now(me, peers[i] = insert(me, names[i]), NULL, 0, 1);
    for (int fd = 3; fd < 64; fd++) setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){4 * KIB}, sizeof(int));
    tell(parent), hear(me, parent);
    for (int i = 0; i < 100 * STOPPED; i++) MUST(fi_tinject(me->ep, bytes, sizeof bytes, peers[i % STOPPED], 1));
    tell(parent), exit(0);
}

/* Each peer that is waited for in turn would add a timeout, so half of their number tells the two apart. */
SCENARIO(exit_waits_for_stopped_peers_together) {
    paths = "tcp", setenv("RIPSTOP_TRANSPORTS", paths, 1), setenv("RIPSTOP_PEER_TIMEOUT", "2", 1);
    struct node *me = open_node((struct setup){0});
    struct peer sender = start(me, owe_everybody_and_exit, (struct setup){0}), peers[STOPPED];
    for (int i = 0; i < STOPPED; i++) peers[i] = start(me, idle, (struct setup){0}), put(&sender, peers[i].name, FI_NAME_MAX);
    hear(NULL, &sender);
    for (int i = 0; i < STOPPED; i++) stop_peer(&peers[i]);
    tell(&sender), hear(NULL, &sender);
    double began = now();
    finish(NULL, &sender);
    CHECK(now() - began < STOPPED / 2 * TIMEOUT);
    for (int i = 0; i < STOPPED; i++) kill_peer(&peers[i]);
    close_node(me);
}

static void forbid(int call, int error) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
    };
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(filter), filter}));
}

/* Talks to a peer that has shared memory, from two endpoints, and expects one line in the log. */
static void manage_without_shared_memory(void (*restrict_this_process)(void)) {
    paths = "shm";
    struct node *first = open_node((struct setup){0});
    struct peer peer = start(first, echo, (struct setup){0});
    int log[2], before = dup(STDERR_FILENO);
    char text[1000] = {0};
    MUST(pipe2(log, O_NONBLOCK));
    restrict_this_process(), dup2(log[1], STDERR_FILENO);
    struct node *me = open_node((struct setup){0}), *third = open_node((struct setup){0});
    dup2(before, STDERR_FILENO), read(log[0], text, sizeof text - 1);
    CHECK(strstr(text, "TCP") && strchr(text, '\n') == text + strlen(text) - 1);
    char in[5];
    send_now(me, insert(me, peer.name), "there", 5, ECHO_TAG);
    CHECK(receive_now(first, peer.addr, in, 5, ECHO_TAG) == 5 && !memcmp(in, "there", 5));
    tell(&peer), finish(first, &peer), close_node(first), close_node(me), close_node(third);
}

static void forbid_memory_files(void) { forbid(SYS_memfd_create, EPERM); }

static void allow_no_file(void) { MUST(setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0})); }

SCENARIO(without_memfd_create_local_peers_use_tcp) { manage_without_shared_memory(forbid_memory_files); }

SCENARIO(under_a_low_limit_on_file_sizes_local_peers_use_tcp) { manage_without_shared_memory(allow_no_file); }

SCENARIO(a_write_that_the_kernel_refuses_ends_the_link_at_both_ends) {
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    struct node *me = open_node((struct setup){0}), *other = open_node((struct setup){.progress = FI_PROGRESS_AUTO});
    fi_addr_t to = insert(me, other->name), from = insert(other, me->name);
    struct op written = {0}, watch = {0};
    struct window window;
    struct fid_mr *mr = expose(other, pages(MIB), MIB, FI_REMOTE_WRITE, &window);
    send_now(me, to, NULL, 0, 1);
    MUST(fi_trecv(other->ep, NULL, 0, NULL, from, 2, 0, &watch));
    forbid(SYS_sendmsg, EPERM);
    MUST(fi_write(me->ep, pages(MIB), MIB, NULL, to, 0, window.key, &written));
    CHECK(await(me, &written) == FI_ECONNRESET && await(other, &watch) == FI_ECONNRESET);
    MUST(fi_close(&mr->fid)), close_node(me), close_node(other);
}
