/* Short tagged messages over verbs, each step in a function of its own for callgrind to count.
 * It uses the scenarios' harness and the stand-in for libibverbs; `bench/instructions --verbs` builds and runs it. */
#include "harness.h"
#include "standin_verbs.h"

enum { WARM_UP = 1280, MESSAGES = 12800, TAG = 1, BURST = 64 };

static struct end { struct fid_ep *ep; struct fid_cq *cq; fi_addr_t to_other; } sender, receiver;
static struct fi_cq_tagged_entry entries[BURST];
static uint64_t out[BURST], in[BURST];

/* Payloads count up from a number that no heading holds. Each of these is the next one. */
#define FIRST 0x5eedfacade000000
static uint64_t to_send = FIRST, to_carry = FIRST;

/* A link that relayed its packets over TCP would deliver them just as well. */
static void find_payloads(const char *bytes, size_t length) {
    for (uint64_t word; length >= sizeof word; bytes++, length--) memcpy(&word, bytes, sizeof word), to_carry += word == to_carry;
}

#define RECEIVE(i) fi_trecv(receiver.ep, &in[i], sizeof *in, NULL, FI_ADDR_UNSPEC, TAG, 0, &in[i])
#define SEND(i) fi_tsend(sender.ep, &out[i], sizeof *out, NULL, sender.to_other, TAG, &out[i])
#define READ(end) fi_cq_read((end).cq, entries, BURST)

/* Only `counted_` ones are counted, so each step has a twin for warming up. */
#define STEP(name, ...) \
    __attribute__((noipa)) void counted_##name(void) { __VA_ARGS__; } \
    static void name(bool counted) { if (counted) counted_##name(); else { __VA_ARGS__; } }

STEP(message_receiver_post, MUST(RECEIVE(0)))
STEP(message_sender_post, MUST(SEND(0)))
STEP(message_receiver_poll, EXPECT(READ(receiver), 1))
STEP(message_sender_poll, EXPECT(READ(sender), 1))

static long sends_left, receives_left;

static inline long entries_of(long read) { return read == -FI_EAGAIN ? 0 : (CHECK(read > 0), read); }

STEP(burst_receiver_post, for (int i = 0; i < BURST; i++) MUST(RECEIVE(i)))
STEP(burst_sender_post, for (int i = 0; i < BURST; i++) MUST(SEND(i)))
STEP(burst_receiver_poll, receives_left -= entries_of(READ(receiver)))
STEP(burst_sender_poll, sends_left -= entries_of(READ(sender)))

/* The ends take turns, as in a ping-pong, where acknowledgements can ride on the replies. */
static void pass_message(bool counted) {
    message_receiver_post(counted), message_sender_post(counted), message_sender_poll(counted), message_receiver_poll(counted);
    struct end was_sender = sender;
    sender = receiver, receiver = was_sender;
}

static void pass_burst(bool counted) {
    sends_left = receives_left = BURST;
    burst_receiver_post(counted), burst_sender_post(counted);
    for (double limit = now() + patience; sends_left || receives_left; CHECK(now() < limit))
        burst_sender_poll(counted), burst_receiver_poll(counted);
}

static void measure(void pass(bool counted), int at_once) {
    struct node *one = open_node((struct setup){.threading = FI_THREAD_SAFE}), *other = open_node((struct setup){0});
    sender = (struct end){one->ep, one->cq, insert(one, other->name)};
    receiver = (struct end){other->ep, other->cq, insert(other, one->name)};
    warm_between(one, sender.to_other, other, receiver.to_other);
    standin_tap = find_payloads;
    for (int passed = 0; passed < WARM_UP + MESSAGES; passed += at_once) {
        for (int i = 0; i < at_once; i++) out[i] = to_send++;
        pass(passed >= WARM_UP);
        for (int i = 0; i < at_once; i++) EXPECT(in[i], out[i]);
        EXPECT(to_send - to_carry, 0);
    }
    close_node(one), close_node(other);
    printf("%d\n", MESSAGES);
}

SCENARIO(message) { measure(pass_message, 1); }
SCENARIO(burst) { measure(pass_burst, BURST); }
