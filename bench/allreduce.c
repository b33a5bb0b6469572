/* Prints the microseconds that an 8-byte allreduce takes, and checks its sums. */
#include <mpi.h>
#include <stdio.h>

enum { WARM_UP = 200, ROUNDS = 2000 };

int main(void) {
    int ranks, rank;
    double start = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (long round = -WARM_UP; round < ROUNDS; round++) {
        long sum;
        if (round == 0) start = MPI_Wtime();
        MPI_Allreduce(&round, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        if (sum != round * ranks) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    if (rank == 0) printf("%.2f\n", (MPI_Wtime() - start) * 1e6 / ROUNDS);
    return MPI_Finalize();
}
