/* The short operations on shared memory, each in a function of its own for callgrind to count.
 * The initiator asks for FI_THREAD_SAFE, which must cost one thread nothing.
 * It uses the scenarios' harness; bench/instructions builds and runs it. */
#include "harness.h"

enum { WARM_UP = 2000, ROUNDS = 10000, TAG = 1 };

static struct node *initiator, *target;
static fi_addr_t to;
static uint64_t out, in, key;

#define STEP(name) __attribute__((noinline)) void counted_##name(void)
#define READ(node, expected) EXPECT(fi_cq_read((node)->cq, (struct fi_cq_tagged_entry[4]){0}, 4), expected)

STEP(receive) { MUST(fi_trecv(target->ep, &in, sizeof in, NULL, FI_ADDR_UNSPEC, TAG, 0, &in)); }
STEP(send) { MUST(fi_tsend(initiator->ep, &out, sizeof out, NULL, to, TAG, &out)); }
STEP(deliver) { READ(target, 1); }
STEP(reap) { READ(initiator, 1); }
STEP(write) { MUST(fi_write(initiator->ep, &out, sizeof out, NULL, to, 0, key, &out)); }
STEP(serve_write) { READ(target, -FI_EAGAIN); }
STEP(end_write) { READ(initiator, 1); }

SCENARIO(short_operations) {
    struct window window;
    struct setup setup = {.threading = FI_THREAD_SAFE};
    initiator = open_node(setup), target = open_node((struct setup){0});
    to = insert(initiator, target->name);
    expose(target, &in, sizeof in, FI_REMOTE_WRITE, &window), key = window.key;
    for (int round = 0; round < WARM_UP; round++) {
        struct op sent = {0}, received = {0}, written = {0};
        MUST(fi_trecv(target->ep, &in, sizeof in, NULL, FI_ADDR_UNSPEC, TAG, 0, &received));
        MUST(fi_tsend(initiator->ep, &out, sizeof out, NULL, to, TAG, &sent));
        MUST(fi_write(initiator->ep, &out, sizeof out, NULL, to, 0, key, &written));
        UNTIL(initiator, (pump(target), sent.endings && received.endings && written.endings));
    }
    for (int round = 0; round < ROUNDS; round++) {
        out++, counted_receive(), counted_send(), counted_deliver(), counted_reap();
        EXPECT(in, out);
    }
    for (int round = 0; round < ROUNDS; round++) {
        out++, counted_write(), counted_serve_write(), counted_end_write();
        EXPECT(in, out);
    }
    printf("%d\n", ROUNDS);
}
