/* A round of one-sided epochs on a new window. Every rank keeps a model of all ranks' memory. The accesses of an
 * epoch touch separate ranges, except for accumulates, whose sum does not depend on their order. */
#include "seeded.h"

enum { ACCESSES_MAX = 12, WORD = sizeof(uint64_t), TERMS_MAX = 40 * KIB };
enum synchronization { FENCE, POST_AND_START, LOCK_EACH, LOCK_ALL, SYNCHRONIZATIONS };

struct access {
    enum { PUT, GET, ACCUMULATE, FETCH_AND_ADD, COMPARE_AND_SWAP, ACCESS_KINDS } kind;
    int origin, target, offset, length, key;
    /* The origin's. `before` is what the model held when the access began. */
    struct buffer out, in;
    unsigned char *before;
    uint64_t comparand;
};

static const char *const after[] = {
    [FENCE] = "a window after a fence", [POST_AND_START] = "a window after MPI_Win_wait",
    [LOCK_EACH] = "a window after MPI_Win_unlock", [LOCK_ALL] = "a window after MPI_Win_unlock_all",
};

static unsigned char *models[RANKS_MAX];
static MPI_Win window;
static int size;

static void add_words(unsigned char *sums, const unsigned char *terms, int length) {
    for (int at = 0; at < length; at += WORD) {
        uint64_t sum, term;
        memcpy(&sum, sums + at, WORD), memcpy(&term, terms + at, WORD);
        memcpy(sums + at, &(uint64_t){sum + term}, WORD);
    }
}

static int draw_accesses(struct access *accesses) {
    int count = 0, used[RANKS_MAX] = {0};
    for (int left = 1 + below(&plan, ACCESSES_MAX); left; left--) {
        struct access it = {.kind = below(&plan, ACCESS_KINDS + 2) % ACCESS_KINDS};
        it.target = below(&plan, ranks);
        it.offset = used[it.target] + below(&plan, 16);
        it.length = draw_length(it.kind == ACCUMULATE && size > TERMS_MAX ? TERMS_MAX : size);
        if (it.kind >= ACCUMULATE) {
            it.offset += -it.offset & (WORD - 1);
            it.length = it.kind == ACCUMULATE ? it.length / WORD * WORD : WORD;
        }
        if (count && accesses[count - 1].kind == ACCUMULATE && chance(&plan, 60)) it = accesses[count - 1];
        it.origin = below(&plan, ranks);
        it.key = below(&plan, INT32_MAX);
        if (it.offset + it.length > size) continue;
        used[it.target] = it.offset + it.length;
        accesses[count++] = it;
    }
    return count;
}

/* MPI's typed buffers must be aligned. */
static struct buffer aligned(int length) {
    struct buffer buffer = blank(length + WORD);
    int shift = -(uintptr_t)buffer.bytes & (WORD - 1);
    buffer.bytes += shift, buffer.offset += shift, buffer.length -= shift;
    return buffer;
}

static void issue(struct access *it) {
    it->out = aligned(it->length), it->in = aligned(it->length);
    it->before = memcpy(malloc(it->length + 1), models[it->target] + it->offset, it->length);
    void *out = memcpy(it->out.bytes, contents(it->key), it->length), *in = it->in.bytes;
    int words = it->length / WORD;
    switch (it->kind) {
    case PUT: MPI_Put(out, it->length, MPI_BYTE, it->target, it->offset, it->length, MPI_BYTE, window); break;
    case GET: MPI_Get(in, it->length, MPI_BYTE, it->target, it->offset, it->length, MPI_BYTE, window); break;
    case ACCUMULATE:
        MPI_Accumulate(out, words, MPI_UINT64_T, it->target, it->offset, words, MPI_UINT64_T, MPI_SUM, window);
        break;
    case FETCH_AND_ADD: MPI_Fetch_and_op(out, in, MPI_UINT64_T, it->target, it->offset, MPI_SUM, window); break;
    default:
        memcpy(&it->comparand, it->before, WORD);
        it->comparand += it->key % 2;
        MPI_Compare_and_swap(out, &it->comparand, in, MPI_UINT64_T, it->target, it->offset, window);
    }
}

static void apply_to_model(const struct access *it) {
    unsigned char *range = models[it->target] + it->offset;
    if (it->kind == PUT || (it->kind == COMPARE_AND_SWAP && it->key % 2 == 0)) memcpy(range, contents(it->key), it->length);
    if (it->kind == ACCUMULATE || it->kind == FETCH_AND_ADD) add_words(range, contents(it->key), it->length);
}

static void check_result(struct access *it) {
    bool fetches = it->kind != PUT && it->kind != ACCUMULATE;
    check_buffer(&it->in, it->before, fetches ? it->length : 0, it->kind == GET ? "a get" : "a fetching atomic");
    release(&it->out), release(&it->in), free(it->before);
}

static void epoch(enum synchronization how, MPI_Group everyone) {
    struct access accesses[ACCESSES_MAX];
    int count = draw_accesses(accesses);
    if (how == FENCE) MPI_Win_fence(0, window);
    if (how == POST_AND_START) MPI_Win_post(everyone, 0, window), MPI_Win_start(everyone, 0, window);
    if (how == LOCK_ALL) MPI_Win_lock_all(0, window);
    for (struct access *it = accesses; it < accesses + count; it++) {
        if (it->kind >= ACCUMULATE && !enabled[ACCUMULATES]) continue;
        if (it->kind == COMPARE_AND_SWAP && it->origin == it->target && !enabled[SWAPS_IN_OWN_WINDOW]) continue;
        if (it->origin == rank) {
            maybe_compute(10);
            if (how == LOCK_EACH) MPI_Win_lock(chance(&own, 50) ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, it->target, 0, window);
            issue(it);
            bool flushes = how == LOCK_ALL && chance(&own, 50);
            if (how == LOCK_EACH) MPI_Win_unlock(it->target, window);
            if (flushes) (chance(&own, 50) ? MPI_Win_flush : MPI_Win_flush_local)(it->target, window);
            if (how == LOCK_EACH || flushes) check_result(it);
        }
        apply_to_model(it);
    }
    if (how == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    if (how == POST_AND_START) MPI_Win_complete(window), MPI_Win_wait(window);
    if (how == LOCK_ALL) MPI_Win_unlock_all(window);
    for (struct access *it = accesses; it < accesses + count; it++)
        if (it->in.bytes) check_result(it);
}

void windows(void) {
    size = (int[]){4 * KIB, 80 * KIB, 300 * KIB, 300 * KIB, MIB + 64 * KIB}[below(&plan, 5)];
    for (int owner = 0; owner < ranks; owner++) models[owner] = memcpy(malloc(size), contents(below(&plan, INT32_MAX)), size);
    struct buffer memory = aligned(size);
    MPI_Group everyone;
    MPI_Comm_group(MPI_COMM_WORLD, &everyone);
    MPI_Win_create(memcpy(memory.bytes, models[rank], size), size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int epochs = 1 + below(&plan, 4); epochs; epochs--) {
        enum synchronization how = below(&plan, SYNCHRONIZATIONS);
        bool passive = how == LOCK_EACH || how == LOCK_ALL;
        MPI_Barrier(MPI_COMM_WORLD);
        epoch(how, everyone);
        if (passive) MPI_Barrier(MPI_COMM_WORLD), MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
        check_buffer(&memory, models[rank], size, after[how]);
        if (passive) MPI_Win_unlock(rank, window);
    }
    MPI_Win_free(&window), MPI_Group_free(&everyone);
    release(&memory);
    for (int owner = 0; owner < ranks; owner++) free(models[owner]);
}
