/* Messages that a local peer reads in place. This file stands in for process_vm_readv, to hold a reader at one step. */
#include "harness.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

/* The first is sent unasked, and the second is announced. A link tries reading in place within a few messages. */
enum { TAG = 1, EAGER = 128 * KIB, ANNOUNCED = 512 * KIB, PIECE = 1024 * KIB, MESSAGES = 20, PROOF = 8 };

/* Shared by the two processes. */
static volatile struct {
    int reads, held, released;
    long result;
    size_t length;
} *both;

struct call { pid_t pid; struct iovec local[2]; const struct iovec *remote; };
/* Takes the place of the next read. */
static long (*instead)(struct call *);

static long perform(struct call *call) { return syscall(SYS_process_vm_readv, call->pid, call->local, 2, call->remote, 2, 0); }

ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long local_count, const struct iovec *remote,
                         unsigned long remote_count, unsigned long flags) {
    if (!both) return syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
    CHECK(local_count == 2 && remote_count == 2 && local[1].iov_len <= PIECE);
    long (*run)(struct call *) = instead ? instead : perform;
    instead = NULL, __atomic_add_fetch(&both->reads, 1, __ATOMIC_SEQ_CST);
    long result = run(&(struct call){pid, {local[0], local[1]}, remote});
    if (run != perform) both->result = result;
    return result;
}

/* Where the system lets no process read its parent, there is nothing to test. */
static bool begin(void) {
    int status;
    if (!both) both = mmap(NULL, sizeof *both, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    memset((void *)both, 0, sizeof *both), progress_only_in_calls();
    struct iovec word = {&status, sizeof status};
    if (!fork()) _exit(prctl(PR_GET_SECCOMP) || syscall(SYS_process_vm_readv, getppid(), &word, 1, &word, 1, 0) < 0);
    return wait(&status) > 0 && status == 0;
}

/* Takes messages that name their patterns, until an empty one. */
static void take_all(struct node *me, struct peer *parent) {
    unsigned char *in = pages(both->length);
    greet(me, parent);
    for (;;) {
        struct op op = {0};
        MUST(fi_trecv(me->ep, in, both->length, NULL, parent->addr, 0, ~0ull, &op));
        MUST(await(me, &op));
        if (!op.entry.len) return;
        CHECK(op.entry.len == both->length && has_pattern(in, op.entry.len, op.entry.tag));
    }
}

/* Sends until the peer is held in a read, and returns the buffer of that send. */
static void *send_until_held(struct node *me, struct peer *peer, struct op *op) {
    double limit = now() + patience;
    for (unsigned seed = 1;; seed++) {
        void *out = patterned(both->length, seed);
        *op = (struct op){0};
        POST(me, fi_tsend(me->ep, out, both->length, NULL, peer->addr, seed, op));
        UNTIL(me, op->endings || both->held);
        if (both->held) return EXPECT(op->endings, 0), out;
        CHECK(!op->entry.err && now() < limit), munmap(out, both->length);
    }
}

static struct peer start_reader(struct node *me, size_t length, long (*hook)(struct call *), body *run) {
    both->length = length, instead = hook;
    struct peer peer = start(me, run, (struct setup){0});
    instead = NULL, greet(me, &peer);
    return peer;
}

/* The link still carries messages whole and in order. */
static void conclude(struct node *me, struct peer *peer) {
    for (unsigned seed = 1000; seed < 1000 + MESSAGES; seed++)
        send_now(me, peer->addr, patterned(both->length, seed), both->length, seed);
    send_now(me, peer->addr, NULL, 0, 0), finish(me, peer), close_node(me);
}

static long stop_first(struct call *call) { return both->held = 1, raise(SIGSTOP), perform(call); }

static long sleep_first(struct call *call) {
    for (both->held = 1; !both->released;) pause_ms(20);
    return perform(call);
}

static long spin_first(struct call *call) {
    for (both->held = 1; !both->released;) {}
    return perform(call);
}

static long stop_after(struct call *call) {
    long result = perform(call);
    return both->held = 1, raise(SIGSTOP), result;
}

static void release(struct peer *peer, long (*hook)(struct call *)) {
    both->released = 1;
    if (hook == stop_first || hook == stop_after) EXPECT(waitpid(peer->pid, &(int){0}, WUNTRACED), peer->pid), resume_peer(peer);
}

SCENARIO(a_cancel_takes_a_buffer_back_from_a_reader_that_is_held_up) {
    long (*const hooks[])(struct call *) = {stop_first, sleep_first, spin_first, stop_after};
    for (size_t i = 0; i < COUNT(hooks) && begin(); i++) {
        struct node *me = open_node((struct setup){0});
        struct peer peer = start_reader(me, ANNOUNCED, hooks[i], take_all);
        struct op op;
        void *out = send_until_held(me, &peer, &op);
        cancel(me, &op);
        memset(out, 0xdd, both->length), release(&peer, hooks[i]), conclude(me, &peer);
        if (hooks[i] != stop_after) EXPECT(both->result, PROOF);
    }
}

static long stop_at_the_next(struct call *call) { return instead = stop_first, perform(call); }

SCENARIO(a_long_message_is_read_in_pieces_and_can_be_cancelled_between_them) {
    /* Its end is too short to be read in place, and then long enough. */
    for (size_t end = KIB; end <= ANNOUNCED && begin(); end *= ANNOUNCED / KIB) {
        struct node *me = open_node((struct setup){0});
        struct peer peer = start_reader(me, 2 * PIECE + end, stop_at_the_next, take_all);
        struct op op;
        void *out = send_until_held(me, &peer, &op);
        cancel(me, &op);
        memset(out, 0xdd, both->length), release(&peer, stop_first), conclude(me, &peer);
        EXPECT(both->result, PROOF);
        CHECK(both->reads > 4);
    }
}

static long await_the_other_read(struct call *call) {
    UNTIL(NULL, both->reads >= 2);
    return perform(call);
}

/* The two poll in turn, so that the parent finds the child's request and its offer at once. */
static void exchange(struct node *me, struct peer *peer, bool is_parent) {
    void *in = pages(ANNOUNCED), *out = patterned(ANNOUNCED, TAG);
    for (int round = 0; round < MESSAGES; round++) {
        struct op received = {0}, sent = {0};
        tell(peer), hear(NULL, peer);
        if (is_parent) hear(NULL, peer);
        MUST(fi_trecv(me->ep, in, ANNOUNCED, NULL, peer->addr, TAG, 0, &received));
        MUST(fi_tsend(me->ep, out, ANNOUNCED, NULL, peer->addr, TAG, &sent));
        if (is_parent) pump(me);
        tell(peer), hear(NULL, peer);
        if (!is_parent) pump(me), pump(me), tell(peer);
        MUST(await(me, &received) || await(me, &sent));
        CHECK(has_pattern(in, ANNOUNCED, TAG));
    }
}

static void exchange_with_parent(struct node *me, struct peer *parent) { greet(me, parent), exchange(me, parent, false); }

SCENARIO(in_an_exchange_both_sides_read_in_place_at_once) {
    if (!begin()) return;
    struct node *me = open_node((struct setup){0});
    struct peer peer = start_reader(me, ANNOUNCED, NULL, exchange_with_parent);
    instead = await_the_other_read, exchange(me, &peer, true);
    CHECK(both->reads >= 2), finish(me, &peer), close_node(me);
}

static void take_until_held(struct node *me, struct peer *parent) {
    void *in = pages(ANNOUNCED);
    greet(me, parent);
    while (!both->held) {
        struct op op = {0};
        MUST(fi_trecv(me->ep, in, ANNOUNCED, NULL, parent->addr, 0, ~0ull, &op));
        UNTIL(me, op.endings || (both->held && both->released));
    }
}

SCENARIO(closing_takes_a_buffer_back_from_a_stopped_reader) {
    if (!begin()) return;
    struct node *me = open_node((struct setup){0});
    struct peer peer = start_reader(me, ANNOUNCED, stop_first, take_until_held);
    send_until_held(me, &peer, &(struct op){0});
    close_node(me), release(&peer, stop_first), finish(NULL, &peer);
    CHECK(both->result <= PROOF);
}

static void *unblock_later(void *faults) {
    struct uffd_msg fault;
    EXPECT(read((long)faults, &fault, sizeof fault), sizeof fault);
    both->held = 1, pause_ms(300), both->released = 1;
    return close((long)faults), NULL;
}

/* The copy stalls within the kernel, on a page that another thread holds back. */
static long stall_within(struct call *call) {
    pthread_t thread;
    struct iovec place = call->local[1];
    long faults = syscall(SYS_userfaultfd, O_CLOEXEC);
    call->local[1].iov_base = pages(ANNOUNCED);
    struct uffdio_register range = {.range = {(uintptr_t)call->local[1].iov_base, ANNOUNCED}, .mode = UFFDIO_REGISTER_MODE_MISSING};
    MUST(ioctl(faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) || ioctl(faults, UFFDIO_REGISTER, &range));
    MUST(pthread_create(&thread, NULL, unblock_later, (void *)faults));
    long result = perform(call);
    return memcpy(place.iov_base, call->local[1].iov_base, place.iov_len), result;
}

SCENARIO(a_cancel_waits_for_a_copy_that_the_kernel_has_begun) {
    if (!begin() || close(syscall(SYS_userfaultfd, O_CLOEXEC))) return;
    struct node *me = open_node((struct setup){0});
    struct peer peer = start_reader(me, ANNOUNCED, stall_within, take_all);
    struct op op;
    void *out = send_until_held(me, &peer, &op);
    cancel(me, &op);
    CHECK(both->released);
    memset(out, 0xdd, ANNOUNCED), conclude(me, &peer);
}

static long refuse(struct call *call) { return (void)call, errno = EPERM, -1; }

/* As if the sender had called exec. */
static long read_another_program(struct call *call) {
    for (int i = 0; i < 2; i++) memset(call->local[i].iov_base, 0xdd, call->local[i].iov_len);
    return call->local[0].iov_len + call->local[1].iov_len;
}

static void take_all_in_a_sandbox(struct node *me, struct peer *parent) {
    struct sock_filter forbid[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL),
    };
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(forbid), forbid}));
    take_all(me, parent);
}

SCENARIO(messages_are_copied_twice_where_they_cannot_be_read_in_place) {
    for (int way = 0; way < 4 && begin(); way++) {
        if (way == 3) setenv("FI_SHM_DISABLE_CMA", "1", 1);
        struct node *me = open_node((struct setup){0});
        struct peer peer = start_reader(me, ANNOUNCED, way ? read_another_program : refuse, way == 2 ? take_all_in_a_sandbox : take_all);
        conclude(me, &peer);
        EXPECT(both->reads, way < 2);
    }
}

static void take_when_told(struct node *me, struct peer *parent) {
    void *in = pages(EAGER);
    greet(me, parent);
    for (unsigned seed = 0; seed < MESSAGES; seed++) {
        hear(NULL, parent), receive_now(me, parent->addr, in, EAGER, TAG);
        CHECK(has_pattern(in, EAGER, seed)), tell(parent), greet(me, parent);
    }
}

/* Programs that never read the completion rely on this, since it holds on libfabric's tcp. */
SCENARIO(a_buffered_message_is_copied_by_the_time_its_post_returns) {
    begin();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start_reader(me, EAGER, NULL, take_when_told);
    for (unsigned seed = 0; seed < MESSAGES; seed++) {
        struct op op = {0};
        void *out = patterned(EAGER, seed);
        MUST(fi_tsend(me->ep, out, EAGER, NULL, peer.addr, TAG, &op));
        memset(out, 0xdd, EAGER), tell(&peer), hear(NULL, &peer);
        MUST(await(me, &op)), greet(me, &peer);
    }
    finish(me, &peer), close_node(me);
}
