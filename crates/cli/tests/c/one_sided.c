/* RMA, atomics and counters, with peers that behave. */
#include "harness.h"
#include <complex.h>
#include <float.h>
#include <math.h>

SCENARIO(reads_see_earlier_writes_in_every_mr_mode) {
    const int modes[] = {0, FI_MR_BASIC, FI_MR_SCALABLE, FI_MR_VIRT_ADDR, FI_MR_PROV_KEY,
                         FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_RAW};
    const size_t sizes[] = {0, 1, 100, 4096, 4097, 70000, 5 * MIB + 3};
    for (size_t mode = 0; mode < COUNT(modes); mode++) {
        struct setup setup = {.mr_mode = modes[mode]};
        struct node *me = open_node(setup);
        struct peer peer = start(me, lender, setup);
        struct window window = borrow(me, &peer);
        /* A key that the library chose is no small number. */
        EXPECT(window.key >> 24 != 0, (modes[mode] & (FI_MR_PROV_KEY | FI_MR_BASIC)) != 0);
        for (size_t i = 0; i < COUNT(sizes); i++) {
            struct op written = {0}, read = {0};
            char *out = patterned(sizes[i], i + 2), *in = pages(sizes[i]);
            size_t cut = sizes[i] / 3;
            uint64_t address = window.base + LENT - sizes[i];
            MUST(fi_writev(me->ep, (struct iovec[]){{out, cut}, {out + cut, sizes[i] - cut}}, NULL, 2, peer.addr, address, window.key, &written));
            MUST(fi_readv(me->ep, (struct iovec[]){{in, cut}, {in + cut, sizes[i] - cut}}, NULL, 2, peer.addr, address, window.key, &read));
            CHECK(!await(me, &written) && !await(me, &read) && has_pattern(in, sizes[i], i + 2));
            CHECK(written.entry.flags == (FI_RMA | FI_WRITE) && read.entry.flags == (FI_RMA | FI_READ));
        }
        tell(&peer), finish(me, &peer), close_node(me);
    }
}

SCENARIO(a_fence_holds_a_write_behind_a_long_read) {
    struct node *me = open_node((struct setup){.more_caps = FI_FENCE});
    /* A carrier takes the link over in the middle of the read. */
    struct peer peer = start(me, lender, COLD);
    struct window window = borrow(me, &peer);
    struct op read = {0}, written = {0};
    char *in = pages(LENT), zeros[8] = {0};
    MUST(fi_read(me->ep, in, LENT, NULL, peer.addr, 0, window.key, &read));
    struct fi_rma_iov end = {LENT - 8, 8, window.key};
    MUST(fi_writemsg(me->ep, &(struct fi_msg_rma){&(struct iovec){zeros, 8}, NULL, 1, peer.addr, &end, 1, &written, 0}, FI_FENCE));
    CHECK(!await(me, &written) && read.endings && has_pattern(in, LENT, 1));
    tell(&peer), finish(me, &peer), close_node(me);
}

static void lend_and_reuse_when_told(struct node *me, struct peer *parent) {
    struct window window;
    char *region = patterned(LENT, 1);
    struct fid_mr *mr = expose(me, region, LENT, FI_REMOTE_READ, &window);
    put(parent, &window, sizeof window);
    receive_now(me, FI_ADDR_UNSPEC, NULL, 0, 1);
    memset(region, 0, LENT);
    hear(me, parent), MUST(fi_close(&mr->fid));
}

SCENARIO(a_send_follows_a_long_read_if_that_order_is_asked_for) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lend_and_reuse_when_told, (struct setup){0});
    struct fi_info *hints = hints_for((struct setup){0}), *info;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAR | FI_ORDER_SAS;
    MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    struct fid_ep *ep = endpoint_for(me, info);
    uint64_t key = borrow(me, &peer).key;
    struct op halves[2] = {0};
    char *in = pages(LENT);
    for (int i = 0; i < 2; i++) MUST(fi_read(ep, in + i * LENT / 2, LENT / 2, NULL, peer.addr, i * LENT / 2, key, &halves[i]));
    MUST(fi_tinject(ep, NULL, 0, peer.addr, 1));
    CHECK(!await(me, &halves[0]) && !await(me, &halves[1]) && has_pattern(in, LENT, 1));
    MUST(fi_close(&ep->fid)), fi_freeinfo(hints), fi_freeinfo(info);
    tell(&peer), finish(me, &peer), close_node(me);
}

static void count_accesses(struct node *me, struct peer *parent) {
    struct window window;
    char *region = pages(MIB);
    struct fid_mr *mr = expose(me, region, MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
    put(parent, &window, sizeof window);
    MUST(fi_cntr_wait(me->remote, 4, -1));
    MUST(await(me, &me->anonymous));
    EXPECT(me->anonymous.entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    CHECK(me->anonymous.entry.data == 77 && me->anonymous.entry.len == MIB && has_pattern(region, MIB, 3));
    hear(me, parent);
    CHECK(fi_cntr_read(me->remote) == 4 && me->anonymous.endings == 1);
    MUST(fi_close(&mr->fid));
}

SCENARIO(counters_rise_once_for_each_call) {
    struct setup setup = {.counters = true, .selective = true, .more_caps = FI_RMA_EVENT};
    struct node *me = open_node(setup);
    struct peer peer = start(me, count_accesses, setup);
    struct window window = borrow(me, &peer);
    struct op refused = {0};
    uint64_t one = 1;
    POST(me, fi_inject_write(me->ep, &one, 8, peer.addr, 0, window.key));
    POST(me, fi_inject_atomic(me->ep, &one, 1, peer.addr, 0, window.key, FI_UINT64, FI_SUM));
    MUST(fi_read(me->ep, pages(MIB), MIB, NULL, peer.addr, 0, window.key, NULL));
    MUST(fi_writedata(me->ep, patterned(MIB, 3), MIB, NULL, 77, peer.addr, 0, window.key, NULL));
    MUST(fi_cntr_wait(me->local, 4, -1));
    MUST(fi_write(me->ep, &one, 8, NULL, peer.addr, MIB, window.key, &refused));
    EXPECT(fi_cntr_wait(me->local, 5, -1), -FI_EAVAIL);
    EXPECT(await(me, &refused), FI_EACCES);
    CHECK(fi_cntr_read(me->local) == 4 && fi_cntr_readerr(me->local) == 1 && !me->anonymous.endings);
    tell(&peer), finish(me, &peer), close_node(me);
}

/* Returns once the error has been counted, as it can be while a program computes, and leaves its entry in the queue. */
static void fail_a_write(struct node *me, fi_addr_t owner, uint64_t key, struct op *op) {
    static uint64_t word;
    *op = (struct op){0};
    MUST(fi_write(me->ep, &word, 8, NULL, owner, LENT, key, op));
    for (double limit = now() + patience; fi_cq_read(me->cq, &(struct fi_cq_tagged_entry){0}, 1) != -FI_EAVAIL;) CHECK(now() < limit);
}

SCENARIO(a_wait_on_a_counter_reports_an_earlier_error_unless_the_program_knows_of_it) {
    enum { BY_A_WAIT, BY_THE_COUNTER, BY_THE_QUEUE, BY_SETTING, WAYS };
    struct node *me = open_node((struct setup){.counters = true});
    struct peer peer = start(me, lender, (struct setup){0});
    uint64_t key = borrow(me, &peer).key;
    for (int told = 0; told < WAYS; told++) {
        struct op refused;
        fail_a_write(me, peer.addr, key, &refused);
        if (told == BY_A_WAIT) EXPECT(fi_cntr_wait(me->local, 1000, 0), -FI_EAVAIL);
        if (told == BY_THE_COUNTER) EXPECT(fi_cntr_readerr(me->local), told + 1);
        if (told == BY_THE_QUEUE) EXPECT(await(me, &refused), FI_EACCES);
        if (told == BY_SETTING) MUST(fi_cntr_seterr(me->local, 0));
        EXPECT(fi_cntr_wait(me->local, 1000, 0), -FI_ETIMEDOUT);
        EXPECT(await(me, &refused), FI_EACCES);
    }
    struct op refused;
    fail_a_write(me, peer.addr, key, &refused);
    EXPECT(fi_cntr_wait(me->local, 1000, 0), -FI_EAVAIL);
    MUST(fi_cntr_adderr(me->local, 5)), EXPECT(fi_cntr_wait(me->local, 1000, 0), -FI_ETIMEDOUT);
    EXPECT(await(me, &refused), FI_EACCES);
    tell(&peer), finish(me, &peer), close_node(me);
}

struct target { struct node *me; fi_addr_t addr; uint64_t key; };

/* A `long double` may have padding. */
static bool are_equal(enum fi_datatype type, const void *got, const void *wanted, size_t length) {
    if (type != FI_LONG_DOUBLE && type != FI_LONG_DOUBLE_COMPLEX) return !memcmp(got, wanted, length);
    for (size_t at = 0; at < length; at += sizeof(long double)) {
        long double ours, theirs;
        memcpy(&ours, (const char *)got + at, sizeof ours), memcpy(&theirs, (const char *)wanted + at, sizeof theirs);
        if (ours != theirs) return false;
    }
    return true;
}

/* Sets the peer's elements, applies the operator in each family that has it, and checks what comes of it. */
static void check_atomic(struct target to, enum fi_datatype type, enum fi_op op, size_t size, uint64_t address,
                         const void *before, const void *operands, const void *comparands, const void *after) {
    enum { N = 3 };
    struct fid_ep *ep = to.me->ep;
    bool compares = op >= FI_CSWAP;
    for (int fetch = compares || op == FI_ATOMIC_READ; fetch < 2; fetch++) {
        struct op ops[3] = {0};
        char old[N * 32], result[N * 32];
        size_t most;
        MUST(compares ? fi_compare_atomicvalid(ep, type, op, &most)
             : fetch  ? fi_fetch_atomicvalid(ep, type, op, &most) : fi_atomicvalid(ep, type, op, &most));
        CHECK(most >= N);
        MUST(fi_write(ep, before, N * size, NULL, to.addr, address, to.key, &ops[0]));
        MUST(compares ? fi_compare_atomic(ep, operands, N, NULL, comparands, NULL, old, NULL, to.addr, address, to.key, type, op, &ops[1])
             : fetch  ? fi_fetch_atomic(ep, operands, N, NULL, old, NULL, to.addr, address, to.key, type, op, &ops[1])
                      : fi_atomic(ep, operands, N, NULL, to.addr, address, to.key, type, op, &ops[1]));
        MUST(fi_read(ep, result, N * size, NULL, to.addr, address, to.key, &ops[2]));
        for (int i = 0; i < 3; i++) MUST(await(to.me, &ops[i]));
        EXPECT(ops[1].entry.flags, FI_ATOMIC | (fetch ? FI_READ : FI_WRITE));
        if (!are_equal(type, result, after, N * size) || (fetch && memcmp(old, before, N * size))) fail(__FILE__, __LINE__, "type and op", type, op);
    }
}

/* The compiler works out what each operator should give. */
#define APPLY(T, type, op, expression) do { \
        T after[3]; \
        for (int i = 0; i < 3; i++) { T t = before[i], b = operands[i], c = comparands[i]; (void)b, (void)c; after[i] = (expression); } \
        for (int address = 16; address < 18; address++) check_atomic(to, type, op, sizeof(T), address, before, operands, comparands, after); \
    } while (0)
#define ARITHMETIC(T, type) \
    APPLY(T, type, FI_SUM, t + b); APPLY(T, type, FI_PROD, t * b); APPLY(T, type, FI_LOR, t || b); \
    APPLY(T, type, FI_LAND, t && b); APPLY(T, type, FI_LXOR, !t != !b); APPLY(T, type, FI_ATOMIC_READ, t); \
    APPLY(T, type, FI_ATOMIC_WRITE, (t, b)); APPLY(T, type, FI_CSWAP, c == t ? b : t); APPLY(T, type, FI_CSWAP_NE, c != t ? b : t)
#define ORDER(T, type) \
    APPLY(T, type, FI_MIN, b < t ? b : t); APPLY(T, type, FI_MAX, b > t ? b : t); APPLY(T, type, FI_CSWAP_LE, c <= t ? b : t); \
    APPLY(T, type, FI_CSWAP_LT, c < t ? b : t); APPLY(T, type, FI_CSWAP_GE, c >= t ? b : t); APPLY(T, type, FI_CSWAP_GT, c > t ? b : t)
#define BITS(T, type) \
    APPLY(T, type, FI_BOR, t | b); APPLY(T, type, FI_BAND, t & b); APPLY(T, type, FI_BXOR, t ^ b); \
    APPLY(T, type, FI_MSWAP, (b & c) | (t & ~c))
#define VALUES(T, unit) T before[] = {-7 * (T)(unit), 0, 100 * (T)(unit)}, operands[] = {3, -2, 99 * (T)(unit)}, comparands[] = {-7 * (T)(unit), 5, 1}
#define INTEGER(T, type) { VALUES(T, 1); ARITHMETIC(T, type); ORDER(T, type); BITS(T, type); }
#define REAL(T, type) { VALUES(T, 1.25); ARITHMETIC(T, type); ORDER(T, type); }
#define COMPLEX(T, type) { VALUES(T, 1.5 + 0.5 * I); ARITHMETIC(T, type); }

SCENARIO(every_atomic_computes_what_c_does) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lender, (struct setup){0});
    struct target to = {me, peer.addr, borrow(me, &peer).key};
    INTEGER(int8_t, FI_INT8) INTEGER(uint8_t, FI_UINT8) INTEGER(int16_t, FI_INT16) INTEGER(uint16_t, FI_UINT16)
    INTEGER(int32_t, FI_INT32) INTEGER(uint32_t, FI_UINT32) INTEGER(int64_t, FI_INT64) INTEGER(uint64_t, FI_UINT64)
    INTEGER(__int128, FI_INT128) INTEGER(unsigned __int128, FI_UINT128)
    REAL(float, FI_FLOAT) REAL(double, FI_DOUBLE)
    COMPLEX(float complex, FI_FLOAT_COMPLEX) COMPLEX(double complex, FI_DOUBLE_COMPLEX)
    REAL(long double, FI_LONG_DOUBLE) COMPLEX(long double complex, FI_LONG_DOUBLE_COMPLEX)

    size_t most;
    EXPECT(fi_atomicvalid(me->ep, FI_LONG_DOUBLE, FI_BXOR, &most), -FI_EOPNOTSUPP);
    EXPECT(fi_atomicvalid(me->ep, FI_LONG_DOUBLE_COMPLEX, FI_MAX, &most), -FI_EOPNOTSUPP);
    EXPECT(fi_atomicvalid(me->ep, FI_FLOAT, FI_BOR, &most), -FI_EOPNOTSUPP);
    EXPECT(fi_atomicvalid(me->ep, FI_FLOAT_COMPLEX, FI_MIN, &most), -FI_EOPNOTSUPP);
    EXPECT(fi_atomicvalid(me->ep, FI_INT8, FI_CSWAP, &most), -FI_EOPNOTSUPP);
    MUST(fi_atomicvalid(me->ep, FI_INT32, FI_SUM, &most));
    struct op op = {0};
    EXPECT(fi_atomic(me->ep, pages(MIB), most + 1, NULL, peer.addr, 0, to.key, FI_INT32, FI_SUM, &op), -FI_EMSGSIZE);
    MUST(fi_atomic(me->ep, pages(MIB), most, NULL, peer.addr, 0, to.key, FI_INT32, FI_SUM, &op));
    MUST(await(me, &op));
    tell(&peer), finish(me, &peer), close_node(me);
}

/* Two numbers, with x87's padding filled. */
static long double *padded(long double first, long double second, int filling) {
    long double *pair = pages(2 * sizeof *pair);
    pair[0] = first, pair[1] = second;
    if (LDBL_MANT_DIG == 64)
        for (int i = 0; i < 2; i++) memset((char *)&pair[i] + 10, filling, sizeof *pair - 10);
    return pair;
}

SCENARIO(long_doubles_keep_their_precision_and_are_compared_by_value) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lender, (struct setup){0});
    uint64_t key = borrow(me, &peer).key;
    const long double tiny = 0x1p-60L, fine = 1 + tiny;
    const struct { enum fi_op op; long double before, operand, comparand, after; } cases[] = {
        {FI_SUM, 1, tiny, 0, fine},        {FI_CSWAP, fine, 7, fine, 7},     {FI_CSWAP, fine, 7, 1, fine},
        {FI_CSWAP_NE, fine, 7, fine, fine}, {FI_CSWAP, -0.0L, 7, 0, 7},      {FI_CSWAP_NE, NAN, 7, NAN, 7},
    };
    for (size_t i = 0; i < 2 * COUNT(cases); i++) {
        const typeof(*cases) *it = &cases[i / 2];
        enum fi_datatype type = i % 2 ? FI_LONG_DOUBLE_COMPLEX : FI_LONG_DOUBLE;
        size_t count = i % 2 ? 1 : 2;
        long double *operands = padded(it->operand, it->operand, 0x11), *comparands = padded(it->comparand, it->comparand, 0x22);
        long double old[2], result[2];
        struct op ops[3] = {0};
        MUST(fi_write(me->ep, padded(it->before, it->before, 0x33), sizeof old, NULL, peer.addr, 0, key, &ops[0]));
        MUST(it->op == FI_SUM ? fi_atomic(me->ep, operands, count, NULL, peer.addr, 0, key, type, it->op, &ops[1])
                              : fi_compare_atomic(me->ep, operands, count, NULL, comparands, NULL, old, NULL, peer.addr, 0, key, type, it->op, &ops[1]));
        MUST(fi_read(me->ep, result, sizeof result, NULL, peer.addr, 0, key, &ops[2]));
        for (int k = 0; k < 3; k++) MUST(await(me, &ops[k]));
        if (result[0] != it->after || result[1] != it->after) fail(__FILE__, __LINE__, "case", i, -1);
    }
    tell(&peer), finish(me, &peer), close_node(me);
}

static void lend_four_ways(struct node *me, struct peer *parent) {
    const uint64_t access[] = {FI_REMOTE_READ | FI_REMOTE_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_REMOTE_READ | FI_REMOTE_WRITE};
    struct window windows[4];
    struct fid_mr *mrs[4];
    char *memory = patterned(5 * MIB, 1);
    for (int i = 0; i < 4; i++) mrs[i] = expose(me, memory + i * MIB, MIB, access[i], &windows[i]);
    MUST(fi_close(&mrs[3]->fid));
    put(parent, windows, sizeof windows);
    hear(me, parent);
    CHECK(has_pattern(memory, 5 * MIB, 1));
    for (int i = 0; i < 3; i++) MUST(fi_close(&mrs[i]->fid));
}

SCENARIO(a_bad_key_fails_alone_and_leaks_nothing) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lend_four_ways, (struct setup){0});
    struct window windows[4];
    get(me, &peer, windows, sizeof windows);
    enum { READS = 1, WRITES = 2 };
    for (size_t size = 8; size <= MIB; size *= 256) {
        const struct { uint64_t key, address; int denied, error; } cases[] = {
            {windows[3].key, 0, READS | WRITES, FI_EKEYREJECTED},       {12345, 0, READS | WRITES, FI_EKEYREJECTED},
            {windows[0].key, MIB - size + 1, READS | WRITES, FI_EACCES}, {windows[0].key, -4, READS | WRITES, FI_EACCES},
            {windows[1].key, 0, WRITES, FI_EACCES},                     {windows[2].key, 0, READS, FI_EACCES},
        };
        for (size_t i = 0; i < COUNT(cases); i++) {
            struct op ops[4] = {0};
            char *local = pages(size), *good = pages(size);
            uint64_t key = cases[i].key, address = cases[i].address;
            if (cases[i].denied & READS) MUST(fi_read(me->ep, local, size, NULL, peer.addr, address, key, &ops[0]));
            if (cases[i].denied & WRITES) MUST(fi_write(me->ep, local, size, NULL, peer.addr, address, key, &ops[1]));
            if (size < 4096) MUST(fi_fetch_atomic(me->ep, local, size, NULL, local, NULL, peer.addr, address, key, FI_INT8, FI_ATOMIC_WRITE, &ops[2]));
            MUST(fi_read(me->ep, good, size, NULL, peer.addr, 0, windows[0].key, &ops[3]));
            CHECK(!await(me, &ops[3]) && has_pattern(good, size, 1) && is_all(local, size, 0));
            bool posted[] = {cases[i].denied & READS, cases[i].denied & WRITES, size < 4096};
            for (int k = 0; k < 3; k++) EXPECT(ops[k].entry.err, posted[k] ? cases[i].error : 0);
        }
    }
    tell(&peer), finish(me, &peer), close_node(me);
}

/* Both sides have far more reads and atomics open than any queue holds, and answer the other's meanwhile. */
static void flood(struct node *me, struct peer *peer) {
    enum { FLOOD = 20000, SIZE = 272 };
    struct window own, theirs;
    char *region = patterned(MIB, 1), *in = pages(FLOOD * SIZE);
    uint64_t one = 1, *sum = (uint64_t *)(region + MIB) - 1, *seen = pages(FLOOD * 8);
    struct op *ops = pages(2 * FLOOD * sizeof *ops);
    *sum = 0;
    struct fid_mr *mr = expose(me, region, MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, &own);
    put(peer, &own, sizeof own), get(me, peer, &theirs, sizeof theirs);
    for (int i = 0; i < FLOOD; i++) {
        MUST(fi_read(me->ep, in + i * SIZE, SIZE, NULL, peer->addr, 0, theirs.key, &ops[2 * i]));
        MUST(fi_fetch_atomic(me->ep, &one, 1, NULL, &seen[i], NULL, peer->addr, MIB - 8, theirs.key, FI_UINT64, FI_SUM, &ops[2 * i + 1]));
    }
    for (int i = 0; i < FLOOD; i++) {
        CHECK(!await(me, &ops[2 * i]) && !await(me, &ops[2 * i + 1]));
        CHECK(has_pattern(in + i * SIZE, SIZE, 1) && seen[i] == (uint64_t)i);
    }
    tell(peer), hear(me, peer);
    EXPECT(*sum, FLOOD);
    MUST(fi_close(&mr->fid));
}

SCENARIO(two_peers_flood_each_other_with_reads) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, flood, (struct setup){0});
    flood(me, &peer);
    finish(me, &peer), close_node(me);
}
