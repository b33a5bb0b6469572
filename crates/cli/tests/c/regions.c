/* A domain's regions, and tables that cannot grow. */
#include "harness.h"

enum { REGIONS = 10000 };
static uint64_t words[REGIONS];
static struct fid_mr *regions[REGIONS];

static void register_all(struct node *me) {
    for (int key = 0; key < REGIONS; key++)
        MUST(fi_mr_reg(me->domain, &words[key], 8, FI_REMOTE_WRITE, 0, key, 0, &regions[key], NULL));
}

static size_t memory_for_regions(int endpoints) {
    struct node *me = open_node((struct setup){.counters = true, .more_caps = FI_RMA_EVENT});
    for (int i = 1; i < endpoints; i++) add_endpoint(me, (char[FI_NAME_MAX]){0});
    size_t before = heap_in_use();
    register_all(me);
    for (int key = 0; key < REGIONS; key++) MUST(fi_mr_bind(regions[key], &me->remote->fid, FI_REMOTE_WRITE));
    return heap_in_use() - before;
}

SCENARIO(regions_take_no_more_memory_with_more_endpoints) {
    size_t with_one = memory_for_regions(1);
    CHECK(memory_for_regions(32) <= with_one + with_one / 10);
}

static int write_word(struct node *me, fi_addr_t to, uint64_t key, uint64_t word) {
    struct op op = {0};
    POST(me, fi_write(me->ep, &word, sizeof word, NULL, to, 0, key, &op));
    return await(me, &op);
}

SCENARIO(a_closed_region_is_closed_on_every_endpoint) {
    enum { TARGETS = 12 };
    struct node *me = open_node((struct setup){0});
    struct fid_ep *endpoints[TARGETS];
    fi_addr_t targets[TARGETS];
    for (int i = 0; i < TARGETS; i++) {
        char name[FI_NAME_MAX];
        endpoints[i] = add_endpoint(me, name), targets[i] = insert(me, name);
    }
    fi_addr_t self = insert(me, me->name);
    for (int i = 0; i < TARGETS; i++) warm_between(me, targets[i], as_node(me, endpoints[i]), self);
    register_all(me);
    /* More than an endpoint remembers. */
    for (int key = 0; key < scaled(REGIONS); key++) MUST(write_word(me, targets[0], key, key + 1));
    for (int key = 0; key < scaled(REGIONS); key++) EXPECT(words[key], key + 1);

    /* Each key is reached through another number of endpoints, is closed, and then names other memory. */
    for (int key = 0; key < TARGETS; key++) {
        uint64_t successor = 0;
        for (int i = 0; i <= key; i++) MUST(write_word(me, targets[i], key, 7));
        MUST(fi_close(&regions[key]->fid));
        for (int i = 0; i < TARGETS; i += 2) EXPECT(write_word(me, targets[i], key, 8), FI_EKEYREJECTED);
        MUST(fi_mr_reg(me->domain, &successor, 8, FI_REMOTE_WRITE, 0, key, 0, &regions[key], NULL));
        for (int i = 0; i < TARGETS; i++) CHECK(!write_word(me, targets[i], key, 100 + i) && successor == 100u + i);
        EXPECT(words[key], 7);
        MUST(fi_close(&regions[key]->fid));
    }
    for (int key = TARGETS; key < REGIONS; key++) MUST(fi_close(&regions[key]->fid));
    for (int i = 0; i < TARGETS; i++) MUST(fi_close(&endpoints[i]->fid));
    close_node(me);
}

SCENARIO(device_memory_is_refused) {
    struct node *me = open_node((struct setup){0});
    struct fi_mr_attr attr = {.mr_iov = &(struct iovec){words, 8}, .iov_count = 1, .access = FI_REMOTE_READ};
    struct fid_mr *mr;
    for (attr.iface = FI_HMEM_CUDA; attr.iface <= FI_HMEM_ZE; attr.iface++) EXPECT(fi_mr_regattr(me->domain, &attr, 0, &mr), -FI_ENOSYS);
    attr.iface = FI_HMEM_SYSTEM;
    MUST(fi_mr_regattr(me->domain, &attr, 0, &mr));
    MUST(fi_close(&mr->fid));
    close_node(me);
}

/* The stack cannot grow either once the limit is reached. */
__attribute__((noinline)) static void grow_stack(void) { explicit_bzero((char[256 * KIB]){0}, 256 * KIB); }

/* Memory runs out in the table or, for regions that no peer may reach, in the objects themselves. */
static void run_out(int part, size_t allowance) {
    struct node *me = open_node((struct setup){0});
    struct sockaddr_in address = *(struct sockaddr_in *)me->name;
    struct fid_mr *mr;
    fi_addr_t index;
    int error = 0;
    uint32_t count = 0;
    grow_stack(), limit_growth(allowance);
    for (; !error; CHECK(++count < 1 << 24)) {
        address.sin_addr.s_addr = htonl(INADDR_LOOPBACK + count);
        if (part < 2) error = -fi_mr_reg(me->domain, words, 8, part ? FI_REMOTE_WRITE : FI_SEND, 0, count, 0, &mr, NULL);
        else if (fi_av_insert(me->av, &address, 1, &index, FI_SYNC_ERR, &error) != 1) CHECK(error);
    }
    EXPECT(error, FI_ENOMEM);
    if (part == 2)
        for (index = 0; index < count - 1; index++) MUST(fi_av_remove(me->av, &index, 1, 0));
    limit_growth(SIZE_MAX);
    /* The failure has left nothing behind under its key. */
    MUST(fi_mr_reg(me->domain, words, 8, FI_REMOTE_WRITE, 0, count - 1, 0, &mr, NULL));
    CHECK(!write_word(me, insert(me, me->name), count - 1, 5) && words[0] == 5);
}

static int trial;
static void run_trial(struct node *none, struct peer *parent) {
    (void)none, (void)parent;
    run_out(trial % 3, (2 + trial / 3) * MIB);
}

SCENARIO(registering_and_inserting_fail_when_memory_runs_out) {
    /* Its thread would reserve an arena, from which the limit takes nothing away. */
    setenv("RIPSTOP_TOP", "0", 1);
    for (trial = 0; trial < 12; trial++) {
        struct peer child = start(NULL, run_trial, (struct setup){0});
        finish(NULL, &child);
    }
}
