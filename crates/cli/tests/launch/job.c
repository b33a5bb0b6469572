/* A ring of messages and a window. Given "survive", the last rank dies and the others carry on, under ULFM. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

enum { LENGTH = 1 << 20 };
static char out[LENGTH], in[LENGTH];

int main(int argc, char **argv) {
    int rank, ranks, left = -1;
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(world, &rank), MPI_Comm_size(world, &ranks);
#ifdef MPIX_ERR_REVOKED
    if (argc > 1 && !strcmp(argv[1], "survive")) {
        MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
        MPI_Barrier(world);
        if (rank == ranks - 1) raise(SIGKILL);
        MPI_Recv(in, 1, MPI_BYTE, ranks - 1, 0, world, MPI_STATUS_IGNORE);
        MPIX_Comm_revoke(world), MPIX_Comm_shrink(world, &world);
        MPI_Comm_size(world, &ranks);
        if (!rank) printf("%d ranks agree\n", ranks);
        return MPI_Finalize();
    }
#endif
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    memset(out, rank + 1, LENGTH);
    MPI_Sendrecv(out, LENGTH, MPI_BYTE, next, 0, in, LENGTH, MPI_BYTE, previous, 0, world, MPI_STATUS_IGNORE);

    MPI_Win window;
    MPI_Win_create(&left, sizeof left, sizeof left, MPI_INFO_NULL, world, &window);
    MPI_Win_fence(0, window), MPI_Put(&rank, 1, MPI_INT, next, 0, 1, MPI_INT, window), MPI_Win_fence(0, window);
    MPI_Win_free(&window);

    int agreed = left == previous && in[0] == previous + 1 && in[LENGTH - 1] == previous + 1;
    MPI_Allreduce(MPI_IN_PLACE, &agreed, 1, MPI_INT, MPI_SUM, world);
    if (!rank) printf("%d ranks agree\n", agreed);
    return MPI_Finalize();
}
