/* The process and the host that the library lives in, and strangers at its door. */
#include "harness.h"
#include <dirent.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

extern char **environ;

static int entries_in(const char *path) {
    DIR *directory = opendir(path);
    int count = 0;
    while (directory && readdir(directory)) count++;
    if (directory) closedir(directory);
    return count;
}

SCENARIO(the_library_is_a_quiet_guest) {
    struct sigaction before[NSIG] = {0}, after;
    char **variables = environ;
    for (int number = 1; number < NSIG; number++) sigaction(number, NULL, &before[number]);
    int descriptors = open_descriptors();
    EXPECT(entries_in("/proc/self/task"), 2 + 1);

    struct node *me = open_node((struct setup){.progress = FI_PROGRESS_AUTO});
    struct peer peer = start(me, echo, (struct setup){0});
    check_echo(me, &peer, MIB);
    for (int i = 0; i < 20; i++) POST(me, fi_tinject(me->ep, NULL, 0, peer.addr, 1));
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[512]; fgets(line, sizeof line, maps);) CHECK(!strstr(line, "/dev/shm"));
    fclose(maps);
    /* Writing to a dead peer must not raise SIGPIPE. */
    kill_peer(&peer);
    for (int i = 0; i < 20; i++) POST(me, fi_tinject(me->ep, NULL, 0, peer.addr, 1)), pump_ms(me, 1);

    /* With our threads running, a signal that this thread blocks stays pending for it. */
    sigset_t term;
    sigemptyset(&term), sigaddset(&term, SIGTERM), sigprocmask(SIG_BLOCK, &term, NULL);
    kill(getpid(), SIGTERM), pause_ms(10);
    EXPECT(sigwaitinfo(&term, NULL), SIGTERM);
    close_node(me);
    for (int number = 1; number < NSIG; number++)
        if (!sigaction(number, NULL, &after)) CHECK(after.sa_handler == before[number].sa_handler);
    CHECK(environ == variables);
    UNTIL(NULL, open_descriptors() <= descriptors + 1);
}

SCENARIO(rma_needs_no_access_to_other_processes) {
    struct sock_filter forbid[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL),
    };
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(forbid), forbid}));
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lender, (struct setup){0});
    struct op op = {0};
    void *in = pages(LENT);
    MUST(fi_read(me->ep, in, LENT, NULL, peer.addr, 0, borrow(me, &peer).key, &op));
    CHECK(!await(me, &op) && has_pattern(in, LENT, 1));
    tell(&peer), finish(me, &peer), close_node(me);
}

/* The socket by which this scenario's path finds the endpoint with that name. */
static int raw_socket(const void *name, struct sockaddr_un *address, socklen_t *length) {
    if (strcmp(paths, "shm")) return memcpy(address, name, *length = sizeof(struct sockaddr_in)), socket(AF_INET, SOCK_STREAM, 0);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    *length = offsetof(struct sockaddr_un, sun_path) + 1 + sprintf(address->sun_path + 1, "ripstop/127.0.0.1:%d", port_of(name));
    return socket(AF_UNIX, SOCK_STREAM, 0);
}

static int intrude(struct node *me, const void *bytes, size_t count) {
    struct sockaddr_un address;
    socklen_t length;
    int stranger = raw_socket(me->name, &address, &length);
    MUST(connect(stranger, (void *)&address, length));
    EXPECT(write(stranger, bytes, count), count);
    return stranger;
}

/* Returns the reason in the refusal. */
static int await_refusal(struct node *me, int stranger) {
    unsigned char greeting[128];
    UNTIL(me, poll(&(struct pollfd){stranger, POLLRDHUP, 0}, 1, 0));
    CHECK(read(stranger, greeting, sizeof greeting) == sizeof greeting && !memcmp(greeting, "ripstop", 8));
    close(stranger);
    return greeting[13];
}

enum { STRANGER, VERSION, KEY, EXPIRED };

SCENARIO(strangers_are_dropped_and_delay_nobody) {
    struct node *me = open_node((struct setup){0});
    const unsigned char from_the_future[128] = {'r', 'i', 'p', 's', 't', 'o', 'p', 0, 200, 0, 201, 0, 1};
    const unsigned char from_the_past[128] = {'r', 'i', 'p', 's', 't', 'o', 'p', 0, 1, 0, 1, 0, 1};
    int silent[300];
    for (size_t i = 0; i < COUNT(silent); i++) silent[i] = intrude(me, "ripst", i % 6);
    EXPECT(await_refusal(me, intrude(me, "GET / HTTP/1.0\r\n\r\n", 18)), STRANGER);
    EXPECT(await_refusal(me, intrude(me, patterned(4096, 1), 4096)), STRANGER);
    EXPECT(await_refusal(me, intrude(me, from_the_future, sizeof from_the_future)), VERSION);
    EXPECT(await_refusal(me, intrude(me, from_the_past, sizeof from_the_past)), VERSION);
    struct peer peer = start(me, echo, (struct setup){0});
    check_echo(me, &peer, MIB);
    CHECK(!poll(&(struct pollfd){silent[COUNT(silent) - 1], POLLIN, 0}, 1, 0));
    for (size_t i = 0; i < COUNT(silent); i++) EXPECT(await_refusal(me, silent[i]), EXPIRED);
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(a_send_to_a_stranger_ends_in_an_error) {
    may_be_relayed("it makes no link");
    struct node *me = open_node((struct setup){0});
    struct peer gone = start(me, idle, COLD);
    struct sockaddr_un address;
    socklen_t length;
    int listener = raw_socket(gone.name, &address, &length);
    kill_peer(&gone);
    CHECK(!bind(listener, (void *)&address, length) && !listen(listener, 1));
    struct op op = {0};
    MUST(fi_tsend(me->ep, "hello", 5, NULL, gone.addr, 1, &op));
    UNTIL(me, poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0));
    EXPECT(write(accept(listener, NULL, NULL), "SSH-2.0\r\n", 9), 9);
    CHECK(await(me, &op) == FI_ECONNREFUSED && op.entry.prov_errno == NEVER_LEFT);
    close_node(me);
}

/* The first peer of a mixed run has no local socket, which leaves its name free. */
SCENARIO(a_squatter_that_never_accepts_costs_only_the_shared_memory) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, echo, (struct setup){0});
    struct sockaddr_un address;
    socklen_t length;
    paths = "shm";
    int squatter = raw_socket(peer.name, &address, &length);
    CHECK(!bind(squatter, (void *)&address, length) && !listen(squatter, 0));
    while (!connect(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0), (void *)&address, length)) {}
    EXPECT(errno, EAGAIN);
    check_echo(me, &peer, 8);
    tell(&peer), finish(me, &peer), close_node(me);
}

static void knock_in_vain(struct node *me, struct peer *parent) {
    struct op op = {0};
    MUST(fi_tsend(me->ep, "let me in", 9, NULL, parent->addr, 1, &op));
    CHECK(await(me, &op) == FI_ECONNREFUSED && op.entry.prov_errno == NEVER_LEFT);
    tell(parent), hear(me, parent);
}

SCENARIO(only_a_peer_with_the_key_gets_in) {
    struct node *me = open_node((struct setup){.key = "the job's own secret"});
    struct op intruded = {0};
    MUST(fi_trecv(me->ep, pages(9), 9, NULL, FI_ADDR_UNSPEC, 1, 0, &intruded));
    for (int i = 0; i < 4; i++) {
        struct peer outsider = start(me, knock_in_vain, (struct setup){.key = i / 2 ? "another job's secret" : NULL, .cold = true});
        hear(me, &outsider);
        struct op op = {0};
        CHECK(!fi_tsend(me->ep, "secret", 6, NULL, outsider.addr, 1, &op) && await(me, &op) == FI_ECONNREFUSED);
        tell(&outsider), finish(me, &outsider);

        struct peer insider = start(me, echo, (struct setup){.key = "the job's own secret"});
        check_echo(me, &insider, 8), check_echo(me, &insider, MIB);
        tell(&insider), finish(me, &insider);
    }
    cancel(me, &intruded), close_node(me);
}

static void dial_and_doze(struct node *me, struct peer *parent) {
    struct op op = {0};
    MUST(fi_tsend(me->ep, "sleepy", 6, NULL, parent->addr, 1, &op));
    tell(parent), hear(NULL, parent);
    MUST(await(me, &op));
}

SCENARIO(a_peer_that_stalls_in_the_handshake_is_not_condemned) {
    may_be_relayed("it is about the handshake");
    progress_only_in_calls();
    struct setup setup = {.key = "the job's own secret", .cold = true};
    struct node *me = open_node(setup);
    struct peer peer = start(me, dial_and_doze, setup);
    char in[6];
    hear(me, &peer), pump_ms(me, 50);
    /* This one came later, so when it has overstayed, so has the peer. */
    EXPECT(await_refusal(me, intrude(me, "", 0)), EXPIRED);
    tell(&peer);
    EXPECT(receive_now(me, peer.addr, in, sizeof in, 1), 6);
    finish(me, &peer), close_node(me);
}

SCENARIO(a_stopped_peer_with_full_buffers_is_not_dead) {
    setenv("RIPSTOP_PEER_TIMEOUT", "2", 1);
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lender, (struct setup){0}), unmet = start(me, echo, COLD);
    uint64_t key = borrow(me, &peer).key;
    struct op written = {0}, first = {0};
    check_echo(me, &peer, 8), stop_peer(&peer), stop_peer(&unmet);
    MUST(fi_write(me->ep, pages(LENT), LENT, NULL, peer.addr, 0, key, &written));
    MUST(fi_tsend(me->ep, NULL, 0, NULL, unmet.addr, 1, &first));
    for (int i = 0; i < 600; i++) pause_ms(10), pump(me);
    CHECK(!written.endings && !first.endings);
    resume_peer(&peer), resume_peer(&unmet);
    CHECK(!await(me, &written) && !await(me, &first));
    tell(&peer), tell(&unmet), finish(me, &peer), finish(me, &unmet), close_node(me);
}
