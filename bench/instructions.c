/* The short operations on shared memory, each in a function of its own for callgrind to count.
 * The initiator asks for FI_THREAD_SAFE, which must cost one thread nothing.
 * It uses the scenarios' harness; bench/instructions builds and runs it. */
#include "harness.h"

enum { WARM_UP = 2000, ROUNDS = 12800, TAG = 1, WINDOW = 64 };

static struct node *initiator, *target;
static fi_addr_t to;
static uint64_t out, in, key, old;
static struct fi_cq_tagged_entry entries[WINDOW];

#define STEP(name) __attribute__((noinline)) void counted_##name(void)
#define READ(node, expected) EXPECT(fi_cq_read((node)->cq, entries, WINDOW), expected)

STEP(receive) { MUST(fi_trecv(target->ep, &in, sizeof in, NULL, FI_ADDR_UNSPEC, TAG, 0, &in)); }
STEP(send) { MUST(fi_tsend(initiator->ep, &out, sizeof out, NULL, to, TAG, &out)); }
STEP(deliver) { READ(target, 1); }
STEP(reap) { READ(initiator, 1); }
STEP(idle) { READ(target, -FI_EAGAIN); }
STEP(write) { MUST(fi_write(initiator->ep, &out, sizeof out, NULL, to, 0, key, &out)); }
STEP(serve_write) { READ(target, -FI_EAGAIN); }
STEP(end_write) { READ(initiator, 1); }
STEP(read) { MUST(fi_read(initiator->ep, &old, sizeof old, NULL, to, 0, key, &old)); }
STEP(serve_read) { READ(target, -FI_EAGAIN); }
STEP(end_read) { READ(initiator, 1); }
STEP(add) { MUST(fi_fetch_atomic(initiator->ep, &out, 1, NULL, &old, NULL, to, 0, key, FI_UINT64, FI_SUM, &old)); }
STEP(serve_add) { READ(target, -FI_EAGAIN); }
STEP(end_add) { READ(initiator, 1); }

/* Whole messages, from post to completion at both ends, a window at a time. With a `step` of -1 their tags come in
 * the opposite order to those of the receives. */
static inline void window_of_messages(int step) {
    struct fid_ep *sender = initiator->ep, *receiver = target->ep;
    long failed = 0, left = WINDOW;
    for (int i = 0; i < WINDOW; i++) failed |= fi_trecv(receiver, &in, sizeof in, NULL, FI_ADDR_UNSPEC, i, 0, &in);
    for (int i = 0; i < WINDOW; i++) failed |= fi_tinject(sender, &out, sizeof out, to, step > 0 ? i : WINDOW - 1 - i);
    MUST(failed);
    for (ssize_t read; left > 0; left -= read) CHECK((read = fi_cq_read(target->cq, entries, WINDOW)) > 0);
    READ(initiator, -FI_EAGAIN);
}

STEP(stream) { window_of_messages(1); }
STEP(reversed) { window_of_messages(-1); }

SCENARIO(short_operations) {
    struct window window;
    struct setup setup = {.threading = FI_THREAD_SAFE};
    initiator = open_node(setup), target = open_node((struct setup){0});
    to = insert(initiator, target->name);
    expose(target, &in, sizeof in, FI_REMOTE_READ | FI_REMOTE_WRITE, &window), key = window.key;
    for (int round = 0; round < WARM_UP; round++) {
        struct op sent = {0}, received = {0}, written = {0};
        MUST(fi_trecv(target->ep, &in, sizeof in, NULL, FI_ADDR_UNSPEC, TAG, 0, &received));
        MUST(fi_tsend(initiator->ep, &out, sizeof out, NULL, to, TAG, &sent));
        MUST(fi_write(initiator->ep, &out, sizeof out, NULL, to, 0, key, &written));
        UNTIL(initiator, (pump(target), sent.endings && received.endings && written.endings));
    }
    for (int round = 0; round < ROUNDS; round++) {
        out++, counted_receive(), counted_idle(), counted_send(), counted_deliver(), counted_reap();
        EXPECT(in, out);
    }
    for (int round = 0; round < ROUNDS; round++) {
        out++, counted_write(), counted_serve_write(), counted_end_write();
        EXPECT(in, out);
    }
    for (int round = 0; round < ROUNDS; round++) {
        in++, counted_read(), counted_serve_read(), counted_end_read();
        EXPECT(old, in);
    }
    for (int round = 0; round < ROUNDS; round++) {
        counted_add(), counted_serve_add(), counted_end_add();
        EXPECT(old + out, in);
    }
    for (int round = 0; round < ROUNDS; round += WINDOW) {
        out++, counted_stream();
        EXPECT(in, out);
    }
    for (int round = 0; round < ROUNDS; round += WINDOW) {
        out++, counted_reversed();
        EXPECT(in, out);
    }
    printf("%d\n", ROUNDS);
}
