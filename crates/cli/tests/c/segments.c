/* Accesses that name several remote segments or none, and regions that have several. */
#include "harness.h"

enum { BOTH = FI_REMOTE_READ | FI_REMOTE_WRITE, MOST = 8, REGIONS = 3, SLOT = 2 * MIB, SPAN = MOST * SLOT };
enum { FIRST_KEY = 50, BAD_KEY = 12345 };
/* On both sides of a frame, for 2 segments and for 8. */
static const size_t SIZES[] = {1, 500, 520, 2100, 70000, MIB + 1};
static const struct setup COUNTED = {.counters = true, .more_caps = FI_RMA_EVENT | FI_FENCE};

/* Both processes see it, so the owner need not be asked what its regions hold. */
static char *memory;
static uint64_t keys[REGIONS];

static void share_memory(void) {
    memory = mmap(NULL, REGIONS * SPAN, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
}

/* They go through the regions in turn, from high addresses to low, and the second is a little longer. */
struct list { struct fi_rma_iov at[MOST]; char *bytes[MOST]; size_t count, length; };

static struct list list_of(size_t count, size_t size) {
    struct list list = {.count = count};
    for (size_t i = 0; i < count; i++) {
        list.at[i] = (struct fi_rma_iov){(MOST - 1 - i) * SLOT + 8, size + 8 * (i == 1), keys[i % REGIONS]};
        list.bytes[i] = memory + i % REGIONS * SPAN + list.at[i].addr, list.length += list.at[i].len;
    }
    return list;
}

static bool holds(struct list *list, const char *bytes) {
    for (size_t i = 0; i < list->count; bytes += list->at[i++].len)
        if (memcmp(list->bytes[i], bytes, list->at[i].len) || list->bytes[i][-1]) return false;
    return true;
}

/* The local buffer is in two parts, which are not those of the list. */
static long transfer(struct node *me, struct peer *peer, bool writes, struct list *list, char *bytes, uint64_t flags, struct op *op) {
    size_t cut = list->length / 3;
    struct iovec parts[] = {{bytes, cut}, {bytes + cut, list->length - cut}};
    struct fi_msg_rma message = {parts, NULL, 2, peer->addr, list->at, list->count, op, list->length << 8 | list->count};
    return (writes ? fi_writemsg : fi_readmsg)(me->ep, &message, FI_COMPLETION | flags);
}

static long swap_words(struct node *me, struct peer *peer, struct list list, void *operands, void *comparands, void *old, struct op *op) {
    size_t count = list.length / 8;
    struct fi_rma_ioc elements[MOST];
    for (size_t i = 0; i < list.count; i++) elements[i] = (struct fi_rma_ioc){list.at[i].addr, list.at[i].len / 8, list.at[i].key};
    struct fi_msg_atomic message = {&(struct fi_ioc){operands, count}, NULL, 1, peer->addr, elements, list.count, FI_UINT64, FI_CSWAP, op, 0};
    return fi_compare_atomicmsg(me->ep, &message, &(struct fi_ioc){comparands, count}, NULL, 1, &(struct fi_ioc){old, count}, NULL, 1, FI_COMPLETION);
}

struct tally { uint64_t entries, last_data, accesses, first_region; };

/* An entry's data gives its write's shape. Its last byte is 0 until it has landed. */
static void check_landed(const struct fi_cq_err_entry *entry) {
    size_t count = entry->data & 0xff, length = entry->data >> 8;
    if (!(entry->flags & FI_REMOTE_CQ_DATA) || !length) return;
    struct list list = list_of(count, (length - 8) / count);
    CHECK(list.bytes[count - 1][list.at[count - 1].len - 1] && entry->flags & FI_REMOTE_WRITE);
}

/* Gives its tally whenever it is asked, and ends at a 0. */
static void own_regions(struct node *me, struct peer *parent) {
    struct fid_mr *mrs[REGIONS];
    struct fid_cntr *counter = NULL;
    for (int i = 0; i < REGIONS; i++) {
        MUST(fi_mr_reg(me->domain, memory + i * SPAN, SPAN, BOTH, 0, FIRST_KEY + i, 0, &mrs[i], NULL));
        keys[i] = fi_mr_key(mrs[i]);
    }
    if (me->remote) MUST(fi_cntr_open(me->domain, &(struct fi_cntr_attr){0}, &counter, NULL)), MUST(fi_mr_bind(mrs[0], &counter->fid, FI_REMOTE_WRITE));
    me->watcher = check_landed, put(parent, keys, sizeof keys);
    for (char asks; get(me, parent, &asks, 1), asks;) {
        while (pump(me)) {}
        struct tally tally = {me->anonymous.endings, me->anonymous.entry.data, 0, 0};
        if (counter) tally.accesses = fi_cntr_read(me->remote), tally.first_region = fi_cntr_read(counter);
        put(parent, &tally, sizeof tally);
    }
    for (int i = 0; i < REGIONS; i++) MUST(fi_close(&mrs[i]->fid));
    if (counter) MUST(fi_close(&counter->fid));
}

static struct tally tally_of(struct node *me, struct peer *owner) {
    struct tally tally;
    return put(owner, "?", 1), get(me, owner, &tally, sizeof tally), tally;
}

static struct peer start_owner(struct node *me, struct setup setup) {
    share_memory();
    struct peer owner = start(me, own_regions, setup);
    return get(me, &owner, keys, sizeof keys), owner;
}

/* Returns how many writes it made, and so how many reads. */
static uint64_t write_and_read_every_shape(struct node *me, struct peer *owner, size_t most) {
    uint64_t rounds = 0;
    for (size_t count = 2; count <= most; count += count < 5 ? 1 : 3)
        for (size_t i = 0; i < COUNT(SIZES); i++) {
            struct list list = list_of(count, SIZES[i]);
            struct op written = {0}, read = {0};
            char *out = patterned(list.length, rounds), *in = pages(list.length);
            bool injects = list.length <= me->info->tx_attr->inject_size;
            POST(me, transfer(me, owner, true, &list, out, FI_REMOTE_CQ_DATA | (injects ? FI_INJECT : 0) | (rounds % 2 ? FI_DELIVERY_COMPLETE : 0), &written));
            if (injects) memset(out, 0, list.length);
            POST(me, transfer(me, owner, false, &list, in, 0, &read));
            CHECK(!await(me, &written) && !await(me, &read) && has_pattern(in, list.length, rounds) && holds(&list, in));
            EXPECT(tally_of(me, owner).entries, ++rounds);
            for (size_t k = 0; k < count; k++) EXPECT(list.bytes[k][list.at[k].len], 0), memset(list.bytes[k], 0, list.at[k].len);
            munmap(out, list.length), munmap(in, list.length);
        }
    return rounds;
}

static void write_data_alone(struct node *me, struct peer *owner) {
    struct op op = {0};
    uint64_t before = tally_of(me, owner).entries;
    POST(me, fi_writemsg(me->ep, &(struct fi_msg_rma){.addr = owner->addr, .context = &op, .data = 43}, FI_REMOTE_CQ_DATA | FI_COMPLETION | FI_DELIVERY_COMPLETE));
    MUST(await(me, &op));
    struct tally after = tally_of(me, owner);
    CHECK(after.entries == before + 1 && after.last_data == 43);
}

SCENARIO(an_access_of_several_segments_is_one_operation) {
    struct node *me = open_node(COUNTED);
    struct peer owner = start_owner(me, COUNTED);
    EXPECT(me->info->tx_attr->rma_iov_limit, MOST);
    uint64_t rounds = write_and_read_every_shape(me, &owner, MOST);

    struct list list = list_of(MOST, 16);
    struct op ops[3] = {0};
    uint64_t *before = patterned(list.length, 1), *operands = patterned(list.length, 2), *comparands = patterned(list.length, 1), *old = pages(list.length);
    for (size_t i = 0; i < list.length / 8; i += 3) comparands[i]++;
    MUST(transfer(me, &owner, true, &list, (char *)before, 0, &ops[0])), MUST(swap_words(me, &owner, list, operands, comparands, old, &ops[1]));
    CHECK(!await(me, &ops[0]) && !await(me, &ops[1]) && has_pattern(old, list.length, 1));
    for (size_t i = 0; i < list.length / 8; i += 3) operands[i] = before[i];
    CHECK(holds(&list, (char *)operands));

    /* Segments that get no byte are ignored, and so is the room that is left in the last. */
    list = list_of(4, 100), list.at[0] = (struct fi_rma_iov){0, 0, BAD_KEY}, list.at[3].key = BAD_KEY, list.length = 108 + 30;
    MUST(transfer(me, &owner, true, &list, patterned(list.length, 3), 0, &ops[2])), MUST(await(me, &ops[2]));
    CHECK(has_pattern(list.bytes[1], 108, 3) && list.bytes[2][29] && !list.bytes[2][30]);
    list.length = 1000;
    EXPECT(transfer(me, &owner, true, &list, pages(1000), 0, NULL), -FI_EINVAL);
    EXPECT(fi_readmsg(me->ep, &(struct fi_msg_rma){.addr = owner.addr, .rma_iov = pages(KIB), .rma_iov_count = MOST + 1}, 0), -FI_EINVAL);

    write_data_alone(me, &owner);
    struct tally tally = tally_of(me, &owner);
    EXPECT(fi_cntr_read(me->local), 2 * rounds + 4), EXPECT(tally.accesses, 2 * rounds + 4), EXPECT(tally.first_region, rounds + 2);
    tell(&owner), finish(me, &owner), close_node(me);
}

SCENARIO(one_bad_segment_fails_its_whole_access_and_no_other) {
    struct node *me = open_node(COUNTED);
    struct peer owner = start_owner(me, COUNTED);
    uint64_t rounds = 0;
    for (size_t size = 8; size <= MIB; size *= 16)
        for (size_t bad = 0; bad < 6; bad++, rounds++) {
            struct list list = list_of(3, size), good = list;
            struct op ops[4] = {0};
            char *out = patterned(list.length, 1), *in = pages(list.length), *zeros = pages(list.length);
            int error = bad < 3 ? FI_EKEYREJECTED : FI_EACCES;
            if (bad < 3) list.at[bad].key = BAD_KEY;
            else list.at[bad - 3].addr = SPAN - 4;
            MUST(transfer(me, &owner, true, &list, out, FI_REMOTE_CQ_DATA, &ops[0])), MUST(transfer(me, &owner, false, &list, out, 0, &ops[1]));
            if (size < 500) MUST(swap_words(me, &owner, list, out, zeros, out, &ops[2])), EXPECT(await(me, &ops[2]), error);
            MUST(transfer(me, &owner, false, &good, in, 0, &ops[3]));
            CHECK(await(me, &ops[0]) == error && ops[0].entry.prov_errno == NEVER_LEFT && await(me, &ops[1]) == error);
            CHECK(!await(me, &ops[3]) && is_all(in, list.length, 0) && has_pattern(out, list.length, 1));
        }
    struct tally tally = tally_of(me, &owner);
    CHECK(tally.accesses == rounds && !tally.entries && !tally.first_region);
    tell(&owner), finish(me, &owner), close_node(me);
}

SCENARIO(an_access_of_several_segments_is_cancelled_and_fenced_whole) {
    enum { OPS = 600 };
    struct node *me = open_node(COUNTED);
    struct peer owner = start_owner(me, COUNTED);
    for (size_t i = 0; i < 2 * COUNT(SIZES); i++) {
        struct list list = list_of(MOST, SIZES[i / 2]), other = list_of(3, 40);
        struct op *ops = pages(OPS * sizeof *ops), after = {0};
        char *bytes = patterned(list.length, 1), *out = patterned(other.length, i + 2);
        stop_peer(&owner);
        for (int k = 0; k < OPS; k++) MUST(transfer(me, &owner, i % 2, &list, bytes, 0, &ops[k]));
        for (int k = 0; k < OPS; k++) cancel(me, &ops[k]);
        MUST(mprotect(bytes, list.length, PROT_NONE)), resume_peer(&owner);
        MUST(transfer(me, &owner, true, &other, out, 0, &after));
        CHECK(!await(me, &after) && holds(&other, out));
    }

    /* The write is to the bytes that the read takes last. */
    struct list list = list_of(MOST, MIB), end = {{list.at[MOST - 1], list.at[MOST - 2]}, .count = 2, .length = 16};
    struct op ops[3] = {0};
    char *in = pages(list.length);
    for (int i = 0; i < 2; i++) end.at[i].addr += MIB - 8, end.at[i].len = 8;
    MUST(transfer(me, &owner, true, &list, patterned(list.length, 1), 0, &ops[0])), MUST(transfer(me, &owner, false, &list, in, 0, &ops[1]));
    MUST(transfer(me, &owner, true, &end, pages(16), FI_FENCE, &ops[2]));
    CHECK(!await(me, &ops[2]) && ops[1].endings && has_pattern(in, list.length, 1) && !list.bytes[MOST - 1][MIB - 1]);
    tell(&owner), finish(me, &owner), close_node(me);
}

static const struct setup OURS = {.provider = "tcp", .plain_names = true, .counters = true, .more_caps = FI_RMA_EVENT};
static const struct setup STOCK = {.provider = "tcp", .stock = true, .progress = FI_PROGRESS_MANUAL};

static void access_as_stock(struct node *me, struct peer *owner) {
    get(me, owner, keys, sizeof keys);
    uint64_t rounds = write_and_read_every_shape(me, owner, 4);
    write_data_alone(me, owner);
    struct tally tally = tally_of(me, owner);
    EXPECT(tally.accesses, 2 * rounds + 1), EXPECT(tally.first_region, rounds), tell(owner);
}

SCENARIO(stock_peers_take_and_make_accesses_of_several_segments) {
    struct node *me = open_node(OURS);
    struct peer peer = start_owner(me, STOCK);
    uint64_t rounds = write_and_read_every_shape(me, &peer, MOST);
    write_data_alone(me, &peer);
    EXPECT(fi_cntr_read(me->local), 2 * rounds + 1);
    tell(&peer), finish(me, &peer);
    peer = start(me, access_as_stock, STOCK);
    own_regions(me, &peer), finish(me, &peer), close_node(me);
}

/* The third is empty, and the fourth starts in the middle of a word. */
static const size_t PARTS[] = {16, 3000, 0, 1004, 12, MIB + 8, 70000, 8};

static char *part(size_t index) { return memory + (COUNT(PARTS) - index) * SLOT; }

static void own_one_region_in_parts(struct node *me, struct peer *parent) {
    struct iovec parts[COUNT(PARTS)];
    struct fid_mr *mr;
    for (size_t i = 0; i < COUNT(parts); i++) parts[i] = (struct iovec){part(i), PARTS[i]};
    CHECK(me->info->domain_attr->mr_iov_limit >= COUNT(parts));
    MUST(fi_mr_regv(me->domain, parts, COUNT(parts), BOTH, 0, FIRST_KEY, 0, &mr, NULL));
    put(parent, &(uint64_t){fi_mr_key(mr)}, 8), hear(me, parent), MUST(fi_close(&mr->fid));
}

SCENARIO(a_region_of_several_segments_is_one_run_of_bytes) {
    for (int virtual = 0; virtual < 2; virtual++) {
        struct setup setup = {.mr_mode = virtual ? FI_MR_VIRT_ADDR | FI_MR_ALLOCATED : 0};
        struct node *me = open_node(setup);
        share_memory();
        struct peer owner = start(me, own_one_region_in_parts, setup);
        uint64_t key, base = virtual ? (uintptr_t)part(0) : 0;
        size_t total = 0;
        get(me, &owner, &key, sizeof key);
        for (size_t i = 0; i < COUNT(PARTS); i++) total += PARTS[i];
        char *model = pages(total);
        const size_t ranges[][2] = {{0, total}, {15, 2}, {1, 4096}, {3016, 1}, {4000, 5000}, {total - 9, 9}, {5000, MIB}, {0, total}};
        for (size_t i = 0; i < COUNT(ranges); i++) {
            size_t offset = ranges[i][0], length = ranges[i][1];
            struct op written = {0}, read = {0};
            char *out = patterned(length, i), *in = pages(length), *wanted = model;
            MUST(fi_write(me->ep, out, length, NULL, owner.addr, base + offset, key, &written));
            MUST(fi_read(me->ep, in, length, NULL, owner.addr, base + offset, key, &read));
            CHECK(!await(me, &written) && !await(me, &read) && has_pattern(in, length, i));
            memcpy(model + offset, out, length);
            for (size_t k = 0; k < COUNT(PARTS); wanted += PARTS[k++]) CHECK(!memcmp(part(k), wanted, PARTS[k]) && !part(k)[PARTS[k]]);
        }

        struct op ops[4] = {0};
        uint64_t operands[3] = {1, 2, 3}, old[3];
        MUST(fi_compare_atomic(me->ep, operands, 3, NULL, model + 8, NULL, old, NULL, owner.addr, base + 8, key, FI_UINT64, FI_CSWAP, &ops[0]));
        CHECK(!await(me, &ops[0]) && !memcmp(old, model + 8, 24) && !memcmp(part(0) + 8, operands, 8) && !memcmp(part(1), operands + 1, 16));
        MUST(fi_atomic(me->ep, operands, 3, NULL, owner.addr, base + 4008, key, FI_UINT64, FI_ATOMIC_WRITE, &ops[1]));
        CHECK(await(me, &ops[1]) == FI_EINVAL && !memcmp(part(3), model + 3016, PARTS[3]) && !memcmp(part(4), model + 4020, PARTS[4]));
        MUST(fi_read(me->ep, old, 9, NULL, owner.addr, base + total - 8, key, &ops[2])), EXPECT(await(me, &ops[2]), FI_EACCES);
        MUST(fi_read(me->ep, old, 8, NULL, owner.addr, base + total - 8, key, &ops[3])), MUST(await(me, &ops[3]));
        tell(&owner), finish(me, &owner), close_node(me);
    }
}
