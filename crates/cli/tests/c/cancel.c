/* Taking memory back: cancelling, and closing regions and endpoints, with transfers under way. */
#include "harness.h"

static void receive_whatever_comes(struct node *me, struct peer *parent) {
    struct window window;
    char *in = pages(LENT);
    struct fid_mr *mr = expose(me, patterned(LENT, 1), LENT, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
    put(parent, &window, sizeof window);
    greet(me, parent);
    /* A cancelled message comes whole or not at all. The last is one byte long. */
    for (size_t length = 0; length != 1;) {
        length = receive_now(me, parent->addr, in, LENT, 3);
        CHECK(has_pattern(in, length, 1));
    }
    echo(me, parent);
    MUST(fi_close(&mr->fid));
}

SCENARIO(cancel_needs_no_help_from_a_stopped_peer) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, receive_whatever_comes, (struct setup){0});
    uint64_t key = borrow(me, &peer).key;
    greet(me, &peer);
    const size_t sizes[] = {200, 60 * KIB, 8 * MIB};
    for (int round = 0; round < 12; round++) {
        enum { OPS = 24 };
        size_t size = sizes[round % 3];
        struct op ops[OPS] = {0};
        char *buffers[OPS];
        if (round < 6) stop_peer(&peer);
        for (int i = 0; i < OPS; i++) {
            char *bytes = buffers[i] = patterned(size, 1);
            struct fi_msg_tagged message = {&(struct iovec){bytes, size}, NULL, 1, peer.addr, 3, 0, &ops[i], 0};
            switch ((i + round) % 4) {
            case 0: MUST(fi_tsendmsg(me->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)); break;
            case 1: MUST(fi_read(me->ep, bytes, size, NULL, peer.addr, 0, key, &ops[i])); break;
            case 2: MUST(fi_write(me->ep, bytes, size, NULL, peer.addr, 0, key, &ops[i])); break;
            case 3: MUST(fi_fetch_atomic(me->ep, bytes, 1, NULL, bytes, NULL, peer.addr, 0, key, FI_UINT8, FI_ATOMIC_READ, &ops[i]));
            }
        }
        for (int polls = 0; polls < round; polls++) pump(me);
        if (round >= 6) stop_peer(&peer);
        for (int i = 0; i < OPS; i++) {
            MUST(fi_cancel(&me->ep->fid, &ops[i]));
            int error = await(me, &ops[i]);
            CHECK(error == FI_ECANCELED || (!error && round >= 6));
            MUST(mprotect(buffers[i], size, PROT_NONE));
        }
        resume_peer(&peer);
        struct op after = {0};
        char *in = pages(8 * MIB);
        MUST(fi_read(me->ep, in, 8 * MIB, NULL, peer.addr, 0, key, &after));
        CHECK(!await(me, &after) && has_pattern(in, 8 * MIB, 1));
        for (int i = 0; i < OPS; i++) munmap(buffers[i], size);
        munmap(in, 8 * MIB);
    }
    send_now(me, peer.addr, patterned(1, 1), 1, 3);
    check_echo(me, &peer, LARGE);
    tell(&peer), finish(me, &peer), close_node(me);
}

enum { RACES = 200 };
static const size_t RACE_SIZES[] = {8, 40 * KIB, 200 * KIB, 4 * MIB};

static void send_in_order(struct node *me, struct peer *parent) {
    greet(me, parent);
    for (int i = 0; i < RACES; i++) {
        size_t size = RACE_SIZES[i % 4];
        void *out = patterned(size, i);
        send_now(me, parent->addr, out, size, 3);
        munmap(out, size);
    }
}

SCENARIO(a_cancelled_receive_leaves_its_message_to_the_next) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, send_in_order, (struct setup){0});
    unsigned seed = 1;
    greet(me, &peer);
    for (int i = 0, tries = 0; i < RACES; tries++) {
        struct op op = {0};
        size_t size = RACE_SIZES[i % 4];
        void *in = pages(size);
        MUST(fi_trecv(me->ep, in, size, NULL, peer.addr, 3, 0, &op));
        for (int polls = rand_r(&seed) % 4 << tries; polls-- && !op.endings;) pump(me);
        MUST(fi_cancel(&me->ep->fid, &op));
        if (await(me, &op)) CHECK(op.entry.err == FI_ECANCELED && is_all(in, size, 0));
        else CHECK(op.entry.len == size && has_pattern(in, size, i)), i++, tries = 0;
        MUST(mprotect(in, size, PROT_NONE)), MUST(madvise(in, size, MADV_DONTNEED));
    }
    finish(me, &peer), close_node(me);
}

static void access_until_refused(struct node *me, struct peer *parent) {
    for (int write = 0; write < 2; write++) {
        struct op op = {0}, next = {0};
        struct window window = borrow(me, parent);
        char *bytes = patterned(LENT, 2);
        MUST(write ? fi_write(me->ep, bytes, LENT, NULL, parent->addr, 0, window.key, &op)
                   : fi_read(me->ep, bytes, LENT, NULL, parent->addr, 0, window.key, &op));
        UNTIL(me, write || bytes[0] != (char)15 || op.endings);
        if (!write) tell(parent), hear(NULL, parent);
        CHECK(await(me, &op) == FI_EKEYREJECTED && op.entry.prov_errno == OUTCOME_UNKNOWN);
        MUST(fi_read(me->ep, bytes, MIB, NULL, parent->addr, 0, window.key, &next));
        CHECK(!await(me, &next) && is_all(bytes, MIB, 0));
        tell(parent);
    }
}

SCENARIO(a_region_closes_under_a_transfer) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, access_until_refused, (struct setup){0});
    for (int write = 0; write < 2; write++) {
        struct window window;
        char *region = memset(pages(LENT), !write, LENT);
        struct fid_mr *mr = expose(me, region, LENT, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
        put(&peer, &window, sizeof window);
        if (write) UNTIL(me, region[0]);
        else hear(me, &peer);
        MUST(fi_close(&mr->fid));
        /* Other memory, in the same place and under the same key. */
        CHECK(mmap(region, LENT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == region);
        MUST(fi_mr_reg(me->domain, region, LENT, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, window.key, 0, &mr, NULL));
        if (!write) tell(&peer);
        hear(me, &peer);
        CHECK(is_all(region, LENT, 0));
        MUST(fi_close(&mr->fid));
    }
    finish(me, &peer), close_node(me);
}

SCENARIO(an_endpoint_closes_with_transfers_open) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lender, (struct setup){0});
    uint64_t key = borrow(me, &peer).key;
    for (int polls = 0; polls < 40; polls += 1 + polls) {
        char name[FI_NAME_MAX], *bytes = pages(LENT);
        struct fid_ep *doomed = add_endpoint(me, name);
        fi_addr_t addr = insert(me, name);
        struct op discarded[3] = {0}, towards = {0};
        MUST(fi_read(doomed, bytes, LENT, NULL, peer.addr, 0, key, &discarded[0]));
        MUST(fi_tsend(doomed, bytes, LENT, NULL, peer.addr, 3, &discarded[1]));
        MUST(fi_trecv(doomed, bytes, LENT, NULL, FI_ADDR_UNSPEC, 4, 0, &discarded[2]));
        MUST(fi_tsend(me->ep, pages(LENT), LENT, NULL, addr, 5, &towards));
        for (int i = 0; i < polls; i++) pump(me);
        MUST(fi_close(&doomed->fid));
        MUST(mprotect(bytes, LENT, PROT_NONE));
        CHECK(await(me, &towards));
        check_echo(me, &peer, LARGE);
        CHECK(!discarded[0].entry.err && !discarded[1].endings && !discarded[2].endings);
    }
    tell(&peer), finish(me, &peer), close_node(me);
}
