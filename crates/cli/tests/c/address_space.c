/* Regions that are not all real memory, up to the whole address space. */
#include "harness.h"
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

enum { BOTH = FI_REMOTE_READ | FI_REMOTE_WRITE, GOOD = 2 * MIB, BAD = 64 * KIB, ROOM = GOOD + BAD + GOOD };
enum flaw { UNMAPPED, PROTECTED, READ_ONLY, TRUNCATED, FLAWS };

/* The owner makes a flaw of each kind between two runs of good bytes. */
struct orders { enum flaw flaw; bool whole; size_t room; };
struct place { uint64_t address, key; };

static void spoil(char *bytes, enum flaw flaw) {
    if (flaw == UNMAPPED) MUST(munmap(bytes, BAD));
    else if (flaw != TRUNCATED) MUST(mprotect(bytes, BAD, flaw == PROTECTED ? PROT_NONE : PROT_READ));
    else {
        int file = memfd_create("truncated", 0);
        MUST(ftruncate(file, BAD));
        CHECK(mmap(bytes, BAD, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == bytes);
        MUST(ftruncate(file, 0)), MUST(close(file));
    }
}

/* The flaw comes after the whole address space has been registered and used, and before any other region is. */
static void own_flawed_regions(struct node *me, struct peer *parent) {
    for (struct orders orders; get(me, parent, &orders, sizeof orders), orders.room;) {
        /* Far below all other mappings, so that the kernel gives a hole to nobody. */
        static uintptr_t next = 1ull << 36;
        char *bytes = mmap((void *)(next += 2 * LENT), orders.room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        EXPECT(bytes, next);
        struct fid_mr *mr;
        if (!orders.whole) spoil(bytes + GOOD, orders.flaw);
        MUST(fi_mr_reg(me->domain, orders.whole ? NULL : bytes, orders.whole ? SIZE_MAX : orders.room, BOTH, 0, 7, 0, &mr, NULL));
        put(parent, &(struct place){orders.whole ? (uintptr_t)bytes : 0, fi_mr_key(mr)}, sizeof(struct place));
        hear(me, parent);
        if (orders.whole) spoil(bytes + GOOD, orders.flaw);
        tell(parent), hear(me, parent);
        CHECK(has_pattern(bytes, GOOD, 1) && has_pattern(bytes + GOOD + BAD, GOOD, 2));
        MUST(fi_close(&mr->fid)), tell(parent);
    }
}

enum verb { READ, WRITE, ADD, LOAD, VERBS };

static struct node *me;
static struct peer owner;

static int try(enum verb verb, void *bytes, size_t length, struct place place, uint64_t offset) {
    struct op op = {0};
    uint64_t address = place.address + offset;
    if (verb == READ) MUST(fi_read(me->ep, bytes, length, NULL, owner.addr, address, place.key, &op));
    else if (verb == WRITE) MUST(fi_write(me->ep, bytes, length, NULL, owner.addr, address, place.key, &op));
    else MUST(fi_fetch_atomic(me->ep, bytes, length / 8, NULL, bytes, NULL, owner.addr, address, place.key, FI_UINT64, verb == ADD ? FI_SUM : FI_ATOMIC_READ, &op));
    return await(me, &op);
}

static void try_flaw(struct orders orders) {
    static char bytes[ROOM];
    struct place place;
    put(&owner, &orders, sizeof orders), get(me, &owner, &place, sizeof place);
    MUST(try(WRITE, bytes, orders.whole ? ROOM : GOOD, place, 0));
    tell(&owner), hear(me, &owner);

    const size_t ranges[][2] = {{GOOD, 8}, {GOOD - 8, 16}, {GOOD + BAD - 8, 4096}, {GOOD - 8, 5000}, {GOOD - 64 * KIB, 256 * KIB}, {0, ROOM}};
    for (size_t i = 0; i < COUNT(ranges); i++)
        for (enum verb verb = 0; verb < (ranges[i][1] <= 4096 ? VERBS : ADD); verb++) {
            bool is_allowed = orders.flaw == READ_ONLY && (verb == READ || verb == LOAD);
            EXPECT(try(verb, bytes, ranges[i][1], place, ranges[i][0]), is_allowed ? 0 : FI_EFAULT);
        }
    if (orders.whole) {
        const uint64_t nowhere[] = {0, 1ull << 62, 1ull << 63, UINT64_MAX - ROOM, UINT64_MAX - 8};
        for (size_t i = 0; i < COUNT(nowhere); i++)
            for (enum verb verb = 0; verb < VERBS; verb++) {
                EXPECT(try(verb, bytes, 8, (struct place){nowhere[i], place.key}, 0), FI_EFAULT);
                if (verb < ADD) EXPECT(try(verb, bytes, ROOM, (struct place){nowhere[i], place.key}, 0), i < 4 ? FI_EFAULT : FI_EACCES);
            }
    }

    /* The link goes on, and all that is beside the flaw can be reached. */
    for (unsigned run = 1; run <= 2; run++) {
        uint64_t offset = run == 1 ? 0 : GOOD + BAD, word = 5, first;
        char *out = patterned(GOOD, run);
        memcpy(&first, out, 8), *(uint64_t *)out -= 5;
        MUST(try(WRITE, out, GOOD, place, offset)), MUST(try(ADD, &word, 8, place, offset)), EXPECT(word, first - 5);
        CHECK(!try(READ, bytes, GOOD, place, offset) && has_pattern(bytes, GOOD, run));
        CHECK(!try(READ, bytes, 100, place, offset + GOOD - 100) && !memcmp(bytes, out + GOOD - 100, 100));
        munmap(out, GOOD);
    }
    tell(&owner), hear(me, &owner);
}

static void try_every_flaw(struct setup setup, size_t room_if_protected) {
    me = open_node(setup), owner = start(me, own_flawed_regions, setup);
    for (enum flaw flaw = 0; flaw < FLAWS; flaw++) {
        try_flaw((struct orders){flaw, true, ROOM});
        if (flaw != TRUNCATED) try_flaw((struct orders){flaw, false, flaw == UNMAPPED ? ROOM : room_if_protected});
    }
    put(&owner, &(struct orders){0}, sizeof(struct orders)), finish(me, &owner), close_node(me);
}

static const uint32_t procmap_query = _IOWR('f', 17, uint64_t[13]);

/* Linux has the query from 6.11, but an emulator may not pass it on. */
static bool kernel_tells_protection(void) {
    uint64_t query[13] = {sizeof query, 0, (uintptr_t)query};
    FILE *listing = fopen("/proc/self/maps", "r");
    bool answers = !ioctl(fileno(listing), procmap_query, query);
    return MUST(fclose(listing)), answers;
}

SCENARIO(a_peer_reaches_any_address_and_gets_an_error_where_there_is_no_memory) {
    /* With this mode an adapter would be given any region that it can take. */
    try_every_flaw((struct setup){.mr_mode = FI_MR_ALLOCATED}, kernel_tells_protection() ? ROOM : LENT);
}

#define LOAD_WORD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define IF_IS(value, then, otherwise) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, then, otherwise)
#define GIVE(result) BPF_STMT(BPF_RET | BPF_K, result)

static int advice_error;

static void try_under_a_filter(struct node *none, struct peer *parent) {
    struct sock_filter filter[] = {
        LOAD_WORD(nr), IF_IS(SYS_process_vm_readv, 1, 0), IF_IS(SYS_process_vm_writev, 0, 1), GIVE(SECCOMP_RET_KILL_PROCESS),
        IF_IS(SYS_madvise, 0, 1), GIVE(SECCOMP_RET_ERRNO | advice_error),
        IF_IS(SYS_ioctl, 0, 3), LOAD_WORD(args[1]), IF_IS(procmap_query, 0, 1), GIVE(SECCOMP_RET_ERRNO | ENOTTY),
        GIVE(SECCOMP_RET_ALLOW),
    };
    (void)none, (void)parent;
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)), MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(filter), filter}));
    try_every_flaw((struct setup){0}, LENT);
}

/* One refuses the advice that faults pages in, and the other takes it and does nothing. */
SCENARIO(missing_memory_is_found_on_an_old_kernel_and_under_an_emulator) {
    for (int emulates = 0; emulates < 2; emulates++) {
        advice_error = emulates ? 0 : EINVAL;
        struct peer child = start(NULL, try_under_a_filter, (struct setup){0});
        finish(NULL, &child);
    }
}
