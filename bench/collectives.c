/* Prints the microseconds of PingPong, Allreduce and Alltoall at each size, and checks their results.
 * Like most benchmarks it sends the same bytes again and again. With the argument "fresh" it writes them first. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST = 4 << 20, BATCHES = 5, ROUNDS_MAX = 2000 };
static const double BATCH_SECONDS = 0.004;

static int rank, ranks, fresh;
static long *out, *in;

static void expect(long got, long wanted) {
    if (got != wanted) MPI_Abort(MPI_COMM_WORLD, 1);
}

static void fill(int count, long round) {
    if (fresh) memset(out, (int)round, count * sizeof *out);
    out[0] = round;
}

static void ping_pong(int count, long round) {
    if (rank == 1) MPI_Recv(in, count, MPI_LONG, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank < 2) fill(count, round), MPI_Send(out, count, MPI_LONG, !rank, 0, MPI_COMM_WORLD);
    if (rank == 0) MPI_Recv(in, count, MPI_LONG, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank < 2) expect(in[0], round);
}

static void allreduce(int count, long round) {
    fill(count, round), MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    expect(in[0], round * ranks);
}

static void alltoall(int count, long round) {
    fill(count * ranks, round), MPI_Alltoall(out, count, MPI_LONG, in, count, MPI_LONG, MPI_COMM_WORLD);
    if (rank == 0) expect(in[count * (ranks - 1)], round);
}

/* The slowest rank's seconds for each round. */
static double batch(void (*run)(int, long), int count, int rounds) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime(), seconds;
    for (int round = 0; round < rounds; round++) run(count, round);
    seconds = (MPI_Wtime() - start) / rounds;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void sweep(const char *name, void (*run)(int, long)) {
    for (int size = sizeof *out; size <= LONGEST; size *= 2) {
        int count = size / sizeof *out;
        batch(run, count, 1);
        double times[BATCHES], fitting = BATCH_SECONDS / batch(run, count, 2);
        int rounds = fitting < ROUNDS_MAX ? 1 + (int)fitting : ROUNDS_MAX;
        for (int i = 0; i < BATCHES; i++) times[i] = batch(run, count, rounds);
        qsort(times, BATCHES, sizeof *times, ascending);
        if (rank == 0) printf("%s %d %.3f\n", name, size, times[BATCHES / 2] * 1e6);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks), MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    fresh = argc > 1 && !strcmp(argv[1], "fresh");
    size_t room = (size_t)LONGEST * ranks;
    out = memset(malloc(room), 1, room), in = memset(malloc(room), 1, room);
    sweep("PingPong", ping_pong), sweep("Allreduce", allreduce), sweep("Alltoall", alltoall);
    return MPI_Finalize();
}
