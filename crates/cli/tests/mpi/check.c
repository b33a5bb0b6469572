/* MPI programs that check their own results. Usage: check PART [LARGEST_MIB]
 * Rank 0 prints "payload N": the bytes that certainly had to travel between ranks. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { \
        if (!(condition)) fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition), MPI_Abort(WORLD, 1); \
    } while (0)
#define WORLD MPI_COMM_WORLD

enum { MIB = 1 << 20 };
static int rank, ranks, left, right;
static long largest = 256 * MIB, payload;

static unsigned char *patterned(long length, int seed) {
    unsigned char *bytes = malloc(length + 1);
    long done = 0;
    for (; done < length && done < 251; done++) bytes[done] = 1 + (done + 7 * seed) % 251;
    for (; done < length; done *= 2) memcpy(bytes + done, bytes, done < length - done ? done : length - done);
    return bytes;
}

static int has_pattern(const unsigned char *bytes, long length, int seed) {
    for (long i = 0; i < length && i < 251; i++)
        if (bytes[i] != 1 + (i + 7 * seed) % 251) return 0;
    return length <= 251 || !memcmp(bytes, bytes + 251, length - 251);
}

static int length_of(MPI_Status *status) {
    int length;
    MPI_Get_count(status, MPI_BYTE, &length);
    return length;
}

static void point_to_point(void) {
    for (long size = 0; size <= largest; size = size ? 4 * size : 1) {
        unsigned char *out = patterned(size, rank), *in = calloc(size + 1, 1);
        MPI_Status status;
        MPI_Sendrecv(out, size, MPI_BYTE, right, 1, in, size + 1, MPI_BYTE, left, 1, WORLD, &status);
        CHECK(length_of(&status) == size && has_pattern(in, size, left) && !in[size]);
        payload += size;
        free(out), free(in);
    }
    /* Unexpected messages of mixed sizes keep their order under wildcards. */
    enum { MANY = 300 };
    MPI_Request requests[MANY];
    unsigned char *out = patterned(MIB, rank), *in = malloc(MIB);
    for (int i = 0; i < MANY; i++) (i % 5 ? MPI_Isend : MPI_Issend)(out, 1 << i % 21, MPI_BYTE, right, i, WORLD, &requests[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < MANY; i++) {
        MPI_Status status;
        MPI_Recv(in, MIB, MPI_BYTE, i % 2 ? left : MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == i && status.MPI_SOURCE == left && has_pattern(in, 1 << i % 21, left));
        payload += 1 << i % 21;
    }
    MPI_Waitall(MANY, requests, MPI_STATUSES_IGNORE);
    MPI_Barrier(WORLD);

    int cancelled;
    MPI_Status status;
    MPI_Irecv(in, 1, MPI_BYTE, left, 999, WORLD, &requests[0]);
    MPI_Cancel(&requests[0]), MPI_Wait(&requests[0], &status), MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
}

static void probes(void) {
    for (long size = 0, matched = 0; size <= 16 * MIB; size = matched ? 8 * size + 1 : size, matched = !matched) {
        unsigned char *out = patterned(size, rank), *in = malloc(size + 1);
        MPI_Request request;
        MPI_Message message;
        MPI_Status status;
        int found;
        MPI_Isend(out, size, MPI_BYTE, right, 5, WORLD, &request);
        MPI_Iprobe(MPI_ANY_SOURCE, 6, WORLD, &found, &status);
        CHECK(!found);
        if (matched) MPI_Mprobe(MPI_ANY_SOURCE, 5, WORLD, &message, &status);
        else MPI_Probe(left, MPI_ANY_TAG, WORLD, &status);
        CHECK(length_of(&status) == size && status.MPI_SOURCE == left && status.MPI_TAG == 5);
        if (matched) MPI_Mrecv(in, size, MPI_BYTE, &message, &status);
        else MPI_Recv(in, size, MPI_BYTE, left, 5, WORLD, &status);
        CHECK(has_pattern(in, size, left));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        payload += size;
        free(out), free(in);
    }
}

static void collectives(void) {
    for (int count = 1; count <= MIB; count *= 32) {
        int *out = malloc(sizeof(int) * count * ranks), *in = malloc(sizeof(int) * count * ranks);
        for (int i = 0; i < count * ranks; i++) out[i] = rank + 3 * i;
        MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, WORLD);
        for (int i = 0; i < count; i++) CHECK(in[i] == ranks * (ranks - 1) / 2 + 3 * i * ranks);
        MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, WORLD);
        for (int i = 0; i < count * ranks; i++) CHECK(in[i] == i / count + 3 * (rank * count + i % count));
        MPI_Allgather(out, count, MPI_INT, in, count, MPI_INT, WORLD);
        for (int i = 0; i < count * ranks; i++) CHECK(in[i] == i / count + 3 * (i % count));
        MPI_Bcast(out, count, MPI_INT, ranks - 1, WORLD);
        for (int i = 0; i < count; i++) CHECK(out[i] == ranks - 1 + 3 * i);
        payload += 2 * sizeof(int) * count * (ranks - 1);
        free(out), free(in);
    }
    MPI_Comm half;
    int sum = rank;
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_MAX, half);
    CHECK(sum == ranks - 1 - (ranks - 1 - rank) % 2);
    MPI_Comm_free(&half);
}

/* An epoch in which this rank reaches `target`, by fence or by lock. */
static void open_epoch(int locked, int target, MPI_Win window) {
    if (locked) MPI_Barrier(WORLD), MPI_Win_lock(MPI_LOCK_SHARED, target, 0, window);
    else MPI_Win_fence(0, window);
}

static void close_epoch(int locked, int target, MPI_Win window) {
    if (!locked) return (void)MPI_Win_fence(0, window);
    MPI_Win_unlock(target, window), MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window), MPI_Win_unlock(rank, window);
}

static void one_sided(void) {
    enum { LENGTH = 16 * MIB, SUMS = 3000 };
    unsigned char *memory = calloc(LENGTH, 1), *in = malloc(LENGTH);
    MPI_Win window;
    MPI_Win_create(memory, LENGTH, 1, MPI_INFO_NULL, WORLD, &window);
    for (int locked = 0; locked < 2; locked++) {
        for (long size = 1; size <= LENGTH; size *= 16) {
            unsigned char *out = patterned(size, rank + locked);
            open_epoch(locked, right, window);
            MPI_Put(out, size, MPI_BYTE, right, LENGTH - size, size, MPI_BYTE, window);
            close_epoch(locked, right, window);
            CHECK(has_pattern(memory + LENGTH - size, size, left + locked));
            open_epoch(locked, right, window);
            MPI_Get(memset(in, 0, size), size, MPI_BYTE, right, LENGTH - size, size, MPI_BYTE, window);
            close_epoch(locked, right, window);
            CHECK(has_pattern(in, size, rank + locked));
            payload += 2 * size;
            free(out);
        }
        double terms[SUMS], *sums = (double *)memory;
        int64_t one = 1, before, *tickets = (int64_t *)(sums + SUMS);
        for (int i = 0; i < SUMS; i++) terms[i] = i + rank, sums[i] = 0;
        *tickets = 0;
        open_epoch(locked, 0, window);
        MPI_Accumulate(terms, SUMS, MPI_DOUBLE, 0, 0, SUMS, MPI_DOUBLE, MPI_SUM, window);
        MPI_Fetch_and_op(&one, &before, MPI_INT64_T, 0, sizeof terms, MPI_SUM, window);
        close_epoch(locked, 0, window);
        for (int i = 0; !rank && i < SUMS; i++) CHECK(sums[i] == i * ranks + ranks * (ranks - 1) / 2);
        MPI_Allreduce(MPI_IN_PLACE, &before, 1, MPI_INT64_T, MPI_SUM, WORLD);
        CHECK(before == ranks * (ranks - 1) / 2 && (rank || *tickets == ranks));
    }
    MPI_Win_free(&window);
}

/* Strided accumulates between fences, on windows that come and go. */
static void fences(void) {
    enum { WINDOWS = 8, EPOCHS = 4, COLUMN = 50, STRIDE = 3 };
    MPI_Datatype strided;
    MPI_Type_vector(COLUMN, 1, STRIDE, MPI_INT, &strided), MPI_Type_commit(&strided);
    for (int made = 0; made < WINDOWS; made++) {
        int *memory = calloc(COLUMN * STRIDE, sizeof(int)), terms[COLUMN];
        MPI_Win window;
        for (int i = 0; i < COLUMN; i++) terms[i] = rank + i;
        MPI_Win_create(memory, COLUMN * STRIDE * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
        for (int epoch = 0; epoch < EPOCHS; epoch++) {
            MPI_Win_fence(0, window);
            for (int target = 0; target < ranks; target++) MPI_Accumulate(terms, COLUMN, MPI_INT, target, 1, 1, strided, MPI_SUM, window);
            MPI_Win_fence(0, window);
            payload += sizeof terms * (ranks - 1);
        }
        for (int i = 0; i < COLUMN * STRIDE; i++)
            CHECK(memory[i] == (i % STRIDE == 1 ? EPOCHS * (ranks * (ranks - 1) / 2 + ranks * (i / STRIDE)) : 0));
        MPI_Win_free(&window), free(memory);
    }
    MPI_Type_free(&strided);
}

int main(int argc, char **argv) {
    const struct { const char *name; void (*run)(void); } parts[] = {
        {"point-to-point", point_to_point}, {"probes", probes}, {"collectives", collectives},
        {"one-sided", one_sided}, {"fences", fences},
    };
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
    if (argc > 2) largest = atol(argv[2]) * MIB;
    for (size_t i = 0; argc > 1 && i < sizeof parts / sizeof *parts; i++)
        if (!strcmp(argv[1], parts[i].name) || !strcmp(argv[1], "all")) parts[i].run(), MPI_Barrier(WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &payload, 1, MPI_LONG, MPI_SUM, WORLD);
    CHECK(payload > 0);
    if (!rank) printf("payload %ld\n", payload);
    return MPI_Finalize();
}
