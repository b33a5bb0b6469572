/* Prints the microseconds of PingPong, Allreduce and Alltoall at each size, and checks their results.
 * Like most benchmarks it sends the same bytes again and again. With the argument "fresh" it writes them first.
 * Each line ends with the core trip before and after its sweep. */
#define _GNU_SOURCE
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SIZES = 20, LONGEST = sizeof(long) << (SIZES - 1), BATCHES = 5, ROUNDS_MAX = 2000, PROBE_US = 4000, PASSES = 64 };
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

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

/* Odd while it is the second core's turn, and negative at the end. */
static _Alignas(128) atomic_long baton;

static void *pass_back(void *unused) {
    for (long seen; (seen = baton) >= 0;)
        if (seen % 2) baton = seen + 1;
    return unused;
}

static void *pass(void *best) {
    for (double end = now_ns() + PROBE_US * 1e3, start; (start = now_ns()) < end;) {
        for (int i = 0; i < PASSES; i++)
            for (long sent = ++baton; baton == sent;) {}
        double trip = (now_ns() - start) / (2 * PASSES);
        if (trip < *(double *)best) *(double *)best = trip;
    }
    baton = -2;
    return NULL;
}

static pthread_t start_on(int core, void *(*work)(void *), void *argument) {
    pthread_t thread;
    pthread_attr_t attributes;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    pthread_attr_init(&attributes), pthread_attr_setaffinity_np(&attributes, sizeof cores, &cores);
    expect(pthread_create(&thread, &attributes, work, argument), 0);
    return thread;
}

/* On rank 0, the nanoseconds for a cache line to cross between the cores. Threads measure it, so that no rank is moved. */
static double core_trip(void) {
    double best = 1e9;
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank != 0) return usleep(PROBE_US), 0;
    baton = 0;
    pthread_t second = start_on(1, pass_back, NULL), first = start_on(0, pass, &best);
    pthread_join(first, NULL), pthread_join(second, NULL);
    return best;
}

static void sweep(const char *name, void (*run)(int, long)) {
    double medians[SIZES], before = core_trip();
    for (int step = 0; step < SIZES; step++) {
        int count = 1 << step;
        batch(run, count, 1);
        double times[BATCHES], fitting = BATCH_SECONDS / batch(run, count, 2);
        int rounds = fitting < ROUNDS_MAX ? 1 + (int)fitting : ROUNDS_MAX;
        for (int i = 0; i < BATCHES; i++) times[i] = batch(run, count, rounds);
        qsort(times, BATCHES, sizeof *times, ascending);
        medians[step] = times[BATCHES / 2];
    }
    double after = core_trip();
    for (int step = 0; step < SIZES && rank == 0; step++)
        printf("%s %zu %.3f %.0f %.0f\n", name, sizeof *out << step, medians[step] * 1e6, before, after);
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
