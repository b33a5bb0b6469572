/* Jobs that hang in each of the usual ways, and some that are merely slow. With four ranks on two hosts, rank 0's partner
 * is on the other host. Each prints a line once all its ranks have started. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IS(name) (!strcmp(argv[1], name))

static char buffer[1 << 20];

static void receive(int from, int tag, MPI_Comm comm) {
    MPI_Recv(buffer, sizeof buffer, MPI_BYTE, from, tag, comm, MPI_STATUS_IGNORE);
}

/* Some tens of microseconds. */
static void compute(void) {
    for (volatile double sum = 1; sum < 10000; sum += 1) {}
}

static void *listen_for_work(void *none) { return receive(MPI_ANY_SOURCE, 6, WORLD), none; }

int main(int argc, char **argv) {
    int rank, size, done = 0;
    MPI_Comm other;
    MPI_Request request;
    /* In case whoever started it never ends it. */
    alarm(600);
    MPI_Init_thread(&argc, &argv, IS("threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &(int){0});
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    const int far = size / 2, partner = (rank + far) % size;
    MPI_Comm_dup(WORLD, &other), MPI_Sendrecv_replace(&done, 1, MPI_INT, partner, 0, partner, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    if (rank == 0) puts("started"), fflush(stdout);

    if (IS("cycle") && rank % far == 0) MPI_Ssend(buffer, 8, MPI_BYTE, partner, 1001, WORLD);
    if (IS("ring")) receive((rank + 1) % size, 5, WORLD);
    if (IS("tag") && rank == 0) MPI_Send(buffer, 8, MPI_BYTE, far, 7, WORLD);
    if (IS("tag") && rank == far) receive(0, 8, WORLD);
    if (IS("communicator") && rank == 0) MPI_Send(buffer, sizeof buffer, MPI_BYTE, far, 7, other);
    if (IS("communicator") && rank == far) MPI_Probe(MPI_ANY_SOURCE, 7, WORLD, MPI_STATUS_IGNORE);
    if (IS("forgotten") && rank == 0) receive(far, 7, WORLD);
    if (IS("unlike") && rank >= far) MPI_Barrier(other);
    if (IS("early") && rank == far) MPI_Send(buffer, 8, MPI_BYTE, 0, 2, WORLD), pause();
    if (IS("early") && rank == 0) receive(far, 1, WORLD);
    if (IS("threads")) pthread_create(&(pthread_t){0}, NULL, listen_for_work, NULL), pause();
    if (IS("absent") && rank == size - 1) pause();
    if (IS("computing") && rank == far) pause();
    if (IS("stopped") && rank == far) raise(SIGSTOP);
    if ((IS("computing") || IS("stopped")) && rank < far) receive(far, 3, WORLD);
    if (IS("limit") && rank == far) receive(0, 2, WORLD);
    while (IS("limit") && rank == 0) MPI_Send(buffer, 32 << 10, MPI_BYTE, far, 1, WORLD);
    while (IS("slow")) {
        if (rank == far) usleep(300000);
        MPI_Sendrecv_replace(buffer, 8, MPI_BYTE, partner, 4, partner, 4, WORLD, MPI_STATUS_IGNORE);
    }
    if (IS("overlap")) MPI_Irecv(buffer, 8, MPI_BYTE, partner, 4, WORLD, &request);
    while (IS("overlap")) compute(), MPI_Test(&request, &done, MPI_STATUS_IGNORE);

    MPI_Barrier(WORLD);
    return MPI_Finalize();
}
