/* Reads and writes that the adapters carry out by themselves. scripts/rdma-tests plays these in its guest. */
#include "harness.h"

enum { BOTH = FI_REMOTE_READ | FI_REMOTE_WRITE, REGION = 4 * MIB, ODD = 24 };

/* What a program that is written for verbs offers, and what one with keys of its own can insist on. */
static const struct setup VERBS = {.provider = "verbs;ofi_rxm", .host = DEVICE_HOST,
                                   .mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR};
static const struct setup OWN_KEYS = {.mr_mode = FI_MR_ALLOCATED};

/* Both processes see it, so the owner need not be asked what its region holds. */
static char *shared(size_t length) {
    char *bytes = mmap(NULL, length + ODD, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(bytes != MAP_FAILED);
    return bytes + ODD;
}

struct order { char *bytes; uint64_t access, key; };

/* Has one region at a time, as it is told. No bytes mean the end. */
static void own_regions(struct node *me, struct peer *parent) {
    struct fid_mr *mr = NULL;
    for (struct order order;;) {
        get(me, parent, &order, sizeof order);
        if (mr) MUST(fi_close(&mr->fid));
        if (!order.bytes) return;
        MUST(fi_mr_reg(me->domain, order.bytes, REGION, order.access, 0, order.key, 0, &mr, NULL));
        bool virtual = me->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
        put(parent, &(struct window){virtual ? (uintptr_t)order.bytes : 0, fi_mr_key(mr)}, sizeof(struct window));
    }
}

static struct window ask_for_region(struct node *me, struct peer *owner, char *bytes, uint64_t access) {
    struct window window;
    put(owner, &(struct order){bytes, access, 7}, sizeof(struct order)), get(me, owner, &window, sizeof window);
    return window;
}

static void dismiss(struct node *me, struct peer *owner) {
    put(owner, &(struct order){0}, sizeof(struct order)), finish(me, owner), close_node(me);
}

static int read_now(struct node *me, struct peer *owner, void *bytes, size_t length, struct window window) {
    struct op op = {0};
    MUST(fi_read(me->ep, bytes, length, NULL, owner->addr, window.base, window.key, &op));
    return await(me, &op);
}

static int write_now(struct node *me, struct peer *owner, const void *bytes, size_t length, struct window window) {
    struct op op = {0};
    MUST(fi_write(me->ep, bytes, length, NULL, owner->addr, window.base, window.key, &op));
    return await(me, &op);
}

/* The owner is not told, and may be stopped. */
static void use_region(struct node *me, struct peer *owner, char *region, struct window window) {
    const size_t sizes[] = {1, 8, 4096, 4097, 8193, 70000, REGION};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct op ops[2] = {0};
        char *in = pages(sizes[i]);
        uint64_t address = window.base + REGION - sizes[i];
        MUST(fi_write(me->ep, patterned(sizes[i], i), sizes[i], NULL, owner->addr, address, window.key, &ops[0]));
        MUST(fi_read(me->ep, in, sizes[i], NULL, owner->addr, address, window.key, &ops[1]));
        CHECK(!await(me, &ops[0]) && !await(me, &ops[1]));
        CHECK(has_pattern(in, sizes[i], i) && has_pattern(region + REGION - sizes[i], sizes[i], i));
    }
    /* More than a queue pair holds. */
    uint32_t last = 300, seen;
    for (uint32_t i = 1; i <= last; i++) POST(me, fi_inject_write(me->ep, &i, sizeof i, owner->addr, window.base, window.key));
    CHECK(!read_now(me, owner, &seen, sizeof seen, window) && seen == last);
}

SCENARIO(regions_are_read_and_written_while_their_owner_is_stopped) {
    char *region = shared(REGION);
    for (int has_own_keys = 0; has_own_keys < 2; has_own_keys++) {
        struct setup setup = has_own_keys ? OWN_KEYS : VERBS;
        struct node *me = open_node(setup);
        struct peer owner = start(me, own_regions, setup);
        for (int round = 0; round < 2; round++) {
            struct window window = ask_for_region(me, &owner, region, BOTH);
            /* Such a key says nothing of the adapter's. */
            if (has_own_keys) pump_ms(me, 200), MUST(read_now(me, &owner, &(char){0}, 1, window));
            stop_peer(&owner), use_region(me, &owner, region, window), resume_peer(&owner);
        }
        dismiss(me, &owner);
    }
}

SCENARIO(an_offloaded_access_that_is_denied_fails_alone) {
    enum { PART = 100 * KIB };
    char *region = shared(REGION), *out = patterned(PART, 1), *in = pages(PART);
    for (int has_own_keys = 0; has_own_keys < 2; has_own_keys++) {
        struct setup setup = has_own_keys ? OWN_KEYS : VERBS;
        struct node *me = open_node(setup);
        struct peer owner = start(me, own_regions, setup);
        struct window window = ask_for_region(me, &owner, region, BOTH);
        const struct window wrong[] = {
            {window.base + REGION - PART + 1, window.key}, {window.base - 1, window.key},
            {window.base, window.key ^ 1}, {window.base, window.key ^ 1ul << 40},
        };
        for (size_t i = 0; i < COUNT(wrong); i++) {
            struct op ops[4] = {0};
            /* The first brings back the queue pair and the key that the last denial took. */
            MUST(read_now(me, &owner, in, 1, window)), pump_ms(me, 200), MUST(read_now(me, &owner, in, 1, window));
            memset(region, 0, REGION), memset(in, 0, PART), stop_peer(&owner);
            MUST(fi_write(me->ep, out, PART, NULL, owner.addr, window.base + MIB, window.key, &ops[0]));
            MUST(fi_write(me->ep, out, PART, NULL, owner.addr, wrong[i].base, wrong[i].key, &ops[1]));
            MUST(fi_write(me->ep, out, PART, NULL, owner.addr, window.base + 2 * MIB, window.key, &ops[2]));
            MUST(fi_read(me->ep, in, PART, NULL, owner.addr, window.base + 2 * MIB, window.key, &ops[3]));
            MUST(await(me, &ops[0])), resume_peer(&owner);
            CHECK(await(me, &ops[1]) && ops[1].entry.prov_errno == NEVER_LEFT);
            CHECK(!await(me, &ops[2]) && !await(me, &ops[3]) && has_pattern(in, PART, 1));
            CHECK(is_all(region, MIB, 0) && is_all(region + 3 * MIB, MIB, 0));
        }

        /* With its own keys, the owner gives the next region the same one. */
        struct window closed = window;
        window = ask_for_region(me, &owner, region, FI_REMOTE_READ);
        EXPECT(write_now(me, &owner, out, PART, closed), has_own_keys ? FI_EACCES : FI_EKEYREJECTED);
        MUST(read_now(me, &owner, in, 1, window)), pump_ms(me, 200);
        EXPECT(write_now(me, &owner, out, PART, window), FI_EACCES);
        CHECK(is_all(region, MIB, 0));
        dismiss(me, &owner);
    }
}

static void close_under_a_write(struct node *me, struct peer *parent) {
    struct window window;
    volatile char *bytes = pages(LENT);
    struct fid_mr *mr = expose(me, (char *)bytes, LENT, BOTH, &window);
    put(parent, &window, sizeof window);
    UNTIL(me, bytes[0]);
    MUST(fi_close(&mr->fid));
    memset((char *)bytes, 0, LENT);
    tell(parent), hear(me, parent);
    CHECK(is_all((char *)bytes, LENT, 0));
}

SCENARIO(closing_a_region_stops_an_offloaded_write) {
    struct node *me = open_node(VERBS);
    struct peer owner = start(me, close_under_a_write, VERBS);
    struct window window = borrow(me, &owner);
    struct op op = {0};
    MUST(fi_write(me->ep, memset(pages(8 * MIB), 1, 8 * MIB), 8 * MIB, NULL, owner.addr, window.base, window.key, &op));
    /* It may have been quicker than the owner. */
    CHECK(!await(me, &op) || (op.entry.err == FI_EKEYREJECTED && op.entry.prov_errno == OUTCOME_UNKNOWN));
    hear(me, &owner);
    EXPECT(write_now(me, &owner, "x", 1, window), FI_EKEYREJECTED);
    tell(&owner), finish(me, &owner), close_node(me);
}

/* The cancel destroys the queue pair, with the completions of the writes before it. */
SCENARIO(an_offloaded_write_lands_once_though_its_queue_pair_is_lost) {
    progress_only_in_calls();
    volatile char *region = shared(REGION);
    struct node *me = open_node(VERBS);
    struct peer owner = start(me, own_regions, VERBS);
    struct window window = ask_for_region(me, &owner, (char *)region, BOTH);
    struct op ops[4] = {0};
    char *out = patterned(MIB, 1), *in = pages(MIB);
    MUST(read_now(me, &owner, in, 5000, window));
    MUST(fi_read(me->ep, in, MIB, NULL, owner.addr, window.base + 2 * MIB, window.key, &ops[0]));
    MUST(fi_write(me->ep, "x", 1, NULL, owner.addr, window.base, window.key, &ops[1]));
    MUST(fi_write(me->ep, out, MIB, NULL, owner.addr, window.base + MIB, window.key, &ops[2]));
    MUST(fi_write(me->ep, "y", 1, NULL, owner.addr, window.base + 1, window.key, &ops[3]));
    for (double limit = now() + patience; region[1] != 'y'; CHECK(now() < limit)) pause_ms(1);
    region[0] = region[1] = 0;
    MUST(fi_cancel(&me->ep->fid, &ops[2])), MUST(munmap(out, MIB));
    CHECK(await(me, &ops[2]) == FI_ECANCELED && ops[2].entry.prov_errno == OUTCOME_UNKNOWN);
    CHECK(!await(me, &ops[0]) && !await(me, &ops[1]) && !await(me, &ops[3]));
    CHECK(!region[0] && !region[1]);
    dismiss(me, &owner);
}

static char *watched;

static void check_what_each_message_follows(struct node *me, struct peer *parent) {
    struct window window;
    struct fid_mr *mr = expose(me, watched, REGION, BOTH, &window);
    put(parent, &window, sizeof window);
    for (unsigned round = 1; receive_now(me, parent->addr, &(char){0}, 1, 1); round++) {
        CHECK(has_pattern(watched, MIB, round));
        if (me->remote) EXPECT(fi_cntr_read(me->remote), 2 * round);
        tell(parent);
    }
    MUST(fi_close(&mr->fid));
}

SCENARIO(messages_and_counters_follow_writes_that_could_be_offloaded) {
    watched = shared(REGION);
    for (int counts = 0; counts < 2; counts++) {
        struct setup setup = VERBS;
        setup.counters = counts, setup.more_caps = counts ? FI_RMA_EVENT : 0;
        struct node *me = open_node(setup);
        struct peer owner = start(me, check_what_each_message_follows, setup);
        struct window window = borrow(me, &owner);
        for (unsigned round = 1; round <= 4; round++) {
            struct op op = {0};
            MUST(fi_write(me->ep, patterned(MIB, round), MIB, NULL, owner.addr, window.base, window.key, &op));
            MUST(fi_tinject(me->ep, "", 1, owner.addr, 1));
            MUST(await(me, &op)), hear(me, &owner);
        }
        send_now(me, owner.addr, "", 0, 1), finish(me, &owner), close_node(me);
    }
}

SCENARIO(a_read_passes_a_message_unless_that_order_is_asked_for) {
    char *region = shared(REGION);
    for (int asks = 0; asks < 2; asks++) {
        struct setup setup = VERBS;
        setup.order = asks ? FI_ORDER_RAS : 0;
        struct node *me = open_node(setup);
        EXPECT(me->info->tx_attr->msg_order & (FI_ORDER_RAS | FI_ORDER_WAS), setup.order);
        struct peer owner = start(me, own_regions, setup);
        struct window window = ask_for_region(me, &owner, region, BOTH);
        struct op op = {0};
        MUST(read_now(me, &owner, &(char){0}, 1, window)), stop_peer(&owner);
        MUST(fi_tinject(me->ep, "", 1, owner.addr, 1));
        MUST(fi_read(me->ep, &(char){0}, 1, NULL, owner.addr, window.base, window.key, &op));
        if (asks) pump_ms(me, 500), CHECK(!op.endings), resume_peer(&owner);
        MUST(await(me, &op));
        if (!asks) resume_peer(&owner);
        dismiss(me, &owner);
    }
}
