/* Guarantees of MPI that rest on the library beneath it, each under the conditions that strain it most.
 * Usage: guarantees PART [ARGUMENT...]
 * Rank 0 prints "payload N": the bytes that rank 1 received from it, or it from rank 1. */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) do { \
        if (!(condition)) fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition), _exit(1); \
    } while (0)
#define WORLD MPI_COMM_WORLD

/* Only turns a hang into a failure. */
enum { PATIENCE_SECONDS = 120 };
static int rank, ranks;
static long payload;

/* MPICH posts a receive from any source both to the library and to its own shared memory, and cancels the loser.
 * Rank 0 needs one sender on each path. */
static void any_source_order(void) {
    enum { COUNT = 2000, SHORT = 8, LONG = 100000, DEPTH = 4, BEYOND_SHORT = 100 };
    static char buffers[DEPTH][LONG];
    MPI_Request requests[DEPTH];
    int total = rank ? COUNT : COUNT * (ranks - 1), *next = calloc(ranks, sizeof *next);
    srand(rank);
    for (int i = 0; i < total + DEPTH; i++) {
        char *buffer = buffers[i % DEPTH];
        MPI_Request *request = &requests[i % DEPTH];
        MPI_Status status;
        if (i >= DEPTH) MPI_Wait(request, &status);
        if (i >= DEPTH && !rank) {
            int length, number;
            MPI_Get_count(&status, MPI_BYTE, &length);
            memcpy(&number, buffer, sizeof number);
            CHECK(number == next[status.MPI_SOURCE]++);
            CHECK(buffer[BEYOND_SHORT] == (length == LONG));
            if (status.MPI_SOURCE == 1) payload += length;
        }
        if (i < total && rank) {
            int length = rand() % 2 ? LONG : SHORT;
            memcpy(memset(buffer, 1, length), &i, sizeof i);
            MPI_Isend(buffer, length, MPI_BYTE, 0, 0, WORLD, request);
        } else if (i < total) {
            buffer[BEYOND_SHORT] = 0;
            MPI_Irecv(buffer, LONG, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, request);
        }
    }
    free(next);
}

/* A cancel that comes once the message has begun to land is too late, and the receive finishes. */
static void late_cancel(void) {
    enum { ROUNDS = 10, LENGTH = 8000000 };
    static char buffer[LENGTH];
    for (int round = 1; round <= ROUNDS; round++, payload += LENGTH) {
        MPI_Request request;
        MPI_Status status;
        int done = false, cancelled = false;
        memset(buffer, rank ? 0 : round, LENGTH);
        if (rank) MPI_Irecv(buffer, LENGTH, MPI_BYTE, 0, 0, WORLD, &request);
        MPI_Barrier(WORLD);
        if (!rank) {
            MPI_Send(buffer, LENGTH, MPI_BYTE, 1, 0, WORLD);
            continue;
        }
        while (!done && !*(volatile char *)buffer) MPI_Test(&request, &done, &status);
        if (!done) MPI_Cancel(&request), MPI_Wait(&request, &status), MPI_Test_cancelled(&status, &cancelled);
        CHECK(!cancelled);
        CHECK(buffer[0] == round && !memcmp(buffer, buffer + 1, LENGTH - 1));
    }
}

/* Sends of `length` bytes, each of which begins with its number. */
struct batch {
    int count, length;
    char *messages;
    MPI_Request *requests;
};

static struct batch start_sends(int count, int length) {
    struct batch batch = {count, length, calloc(count, length), calloc(count, sizeof(MPI_Request))};
    for (int i = 0; i < count; i++)
        MPI_Isend(memcpy(batch.messages + (long)i * length, &i, sizeof i), length, MPI_BYTE, !rank, 0, WORLD, &batch.requests[i]);
    payload += (long)count * length;
    return batch;
}

static void finish_sends(struct batch batch) {
    for (int i = 0; i < batch.count; i++) MPI_Wait(&batch.requests[i], MPI_STATUS_IGNORE);
    free(batch.messages), free(batch.requests);
}

static void receive_in_order(int count, int length) {
    int *message = malloc(length);
    for (int i = 0; i < count; i++) {
        MPI_Recv(message, length, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(*message == i);
    }
    free(message);
}

/* A barrier gets through behind any number of sends that have no receive yet. */
static void flood(int count, int length) {
    struct batch batch = start_sends(count, length);
    MPI_Barrier(WORLD);
    receive_in_order(count, length);
    finish_sends(batch);
}

static void create(const char *path) {
    FILE *file = fopen(path, "w");
    CHECK(file && !fclose(file));
}

static void wait_outside_mpi(const char *path) {
    while (access(path, F_OK)) usleep(1000);
}

/* MPI_Isend returns while the receiver is outside MPI. Files in `directory` tell each when the other is ready. */
static void absent_receiver(const char *directory) {
    enum { COUNT = 1000, LENGTH = 4096 };
    CHECK(!chdir(directory));
    if (rank) {
        create("left"), wait_outside_mpi("started");
        receive_in_order(COUNT, LENGTH);
    } else {
        wait_outside_mpi("left");
        struct batch batch = start_sends(COUNT, LENGTH);
        create("started");
        finish_sends(batch);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    alarm(PATIENCE_SECONDS);
    MPI_Barrier(WORLD);
    if (argc == 2 && !strcmp(argv[1], "any-source-order")) any_source_order();
    else if (argc == 2 && !strcmp(argv[1], "late-cancel")) late_cancel();
    else if (argc == 4 && !strcmp(argv[1], "flood")) flood(atoi(argv[2]), atoi(argv[3]));
    else if (argc == 3 && !strcmp(argv[1], "absent-receiver")) absent_receiver(argv[2]);
    else CHECK(!"the arguments name a part");
    if (!rank) printf("payload %ld\n", payload);
    return MPI_Finalize();
}
