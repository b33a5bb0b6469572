/* Rank 0 prints a line once all have a window. They wait for DIRECTORY/tried, while somebody else has a go at their ports.
 *
 *   intruder DIRECTORY
 *
 * Each then checks that its window is as it was, and that it has no message. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { WORDS = 512 };

int main(int argc, char **argv) {
    static long words[WORDS], copy[WORDS];
    int rank, size, found = 0, tried = 0;
    MPI_Win window;
    MPI_Init(&argc, &argv), MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int i = 0; i < WORDS; i++) words[i] = 1 + i;
    if (chdir(argv[1])) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Win_create(words, sizeof words, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!rank) puts("waiting"), fflush(stdout);
    while (!tried && !found) {
        usleep(1000), tried = !access("tried", F_OK);
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    }
    MPI_Win_fence(0, window);
    MPI_Get(copy, sizeof copy, MPI_BYTE, (rank + 1) % size, 0, sizeof copy, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < WORDS; i++) found |= copy[i] != 1 + i;
    MPI_Win_free(&window), MPI_Finalize();
    return found;
}
