/* Two ranks for scripts/network-faults.
 *
 *   faults stream DIRECTORY   Each sends the other numbered messages of every kind of size, and checks every byte of
 *                             what it gets. They make DIRECTORY/started, and go on until DIRECTORY/stop appears.
 *   faults rate               Prints the Mbit/s of 8 MiB messages, each of which waits for an answer. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WINDOW = 16, LONGEST = 2 << 20, TAG = 1 };
static int rank;

static size_t length_of(uint64_t number) {
    static const size_t lengths[] = {8, 24, 256, 4096, 8, 9000, 64, 70000, 8, 16, 300000, 1000, 8, 40, 8};
    return number % 97 == 0 ? LONGEST : lengths[number % (sizeof lengths / sizeof *lengths)];
}

static uint64_t word(int sender, uint64_t number, size_t index) { return (number * 2 + sender) << 24 | index; }

static void check(const uint64_t *words, const MPI_Status *status, uint64_t number) {
    int length;
    MPI_Get_count(status, MPI_BYTE, &length);
    for (size_t i = 0; i < length_of(number) / 8; i++) {
        if ((size_t)length == length_of(number) && words[i] == word(!rank, number, i)) continue;
        fprintf(stderr, "rank %d: word %zu of message %lu is wrong, and it has %d bytes\n", rank, i, number, length);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void stream(const char *directory) {
    uint64_t *out = malloc((size_t)WINDOW * LONGEST), *in = malloc((size_t)WINDOW * LONGEST), count = 0;
    double longest = 0;
    if (!out || !in || chdir(directory)) MPI_Abort(MPI_COMM_WORLD, 1);
    for (int stop = 0; !stop; count += WINDOW) {
        MPI_Request requests[2 * WINDOW];
        MPI_Status statuses[2 * WINDOW];
        double start = MPI_Wtime();
        for (size_t i = 0; i < WINDOW; i++) {
            uint64_t *words = out + i * LONGEST / 8, number = count + i;
            for (size_t j = 0; j < length_of(number) / 8; j++) words[j] = word(rank, number, j);
            MPI_Irecv(in + i * LONGEST / 8, LONGEST, MPI_BYTE, MPI_ANY_SOURCE, TAG, MPI_COMM_WORLD, &requests[i]);
            MPI_Isend(words, length_of(number), MPI_BYTE, !rank, TAG, MPI_COMM_WORLD, &requests[WINDOW + i]);
        }
        /* Sleeping in an outage leaves the cores to others. */
        for (int done; MPI_Testall(2 * WINDOW, requests, &done, statuses), !done;)
            if (MPI_Wtime() - start > 0.1) usleep(1000);
        for (size_t i = 0; i < WINDOW; i++) check(in + i * LONGEST / 8, &statuses[i], count + i);
        if (!count && !rank) fclose(fopen("started", "w"));
        stop = !access("stop", F_OK);
        MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        if (MPI_Wtime() - start > longest) longest = MPI_Wtime() - start;
    }
    if (!rank) printf("%lu messages each way, once and in order; the longest pause was %.1f s\n", count, longest);
}

static void rate(void) {
    enum { LENGTH = 8 << 20, WARM_UP = 2, MESSAGES = 20 };
    char *bytes = calloc(LENGTH, 1);
    double start = 0;
    for (int i = -WARM_UP; i < MESSAGES; i++) {
        if (!i) start = MPI_Wtime();
        if (!rank) MPI_Send(bytes, LENGTH, MPI_BYTE, 1, TAG, MPI_COMM_WORLD);
        MPI_Recv(bytes, LENGTH, MPI_BYTE, !rank, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank) MPI_Send(bytes, 0, MPI_BYTE, 0, TAG, MPI_COMM_WORLD);
    }
    if (!rank) printf("%.0f\n", 8e-6 * LENGTH * MESSAGES / (MPI_Wtime() - start));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc == 3) stream(argv[2]);
    else rate();
    MPI_Finalize();
    return 0;
}
