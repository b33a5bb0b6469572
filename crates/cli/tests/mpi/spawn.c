/* Ranks that meet by MPI_Comm_spawn, and then again by a port's name. */
#include <mpi.h>

static int trade(MPI_Comm other, int own) {
    int theirs = 0;
    MPI_Sendrecv(&own, 1, MPI_INT, 0, 0, &theirs, 1, MPI_INT, 0, 0, other, MPI_STATUS_IGNORE);
    return theirs;
}

int main(int argc, char **argv) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm spawned, connected;
    MPI_Init(&argc, &argv), MPI_Comm_get_parent(&spawned);
    int is_parent = spawned == MPI_COMM_NULL;
    if (is_parent) {
        MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &spawned, MPI_ERRCODES_IGNORE);
        MPI_Open_port(MPI_INFO_NULL, port), MPI_Send(port, sizeof port, MPI_CHAR, 0, 1, spawned);
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &connected), MPI_Close_port(port);
    } else {
        MPI_Recv(port, sizeof port, MPI_CHAR, 0, 1, spawned, MPI_STATUS_IGNORE);
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &connected);
    }
    int sum = trade(spawned, 1 + is_parent) + trade(connected, 1 + is_parent);
    MPI_Comm_disconnect(&connected), MPI_Comm_disconnect(&spawned), MPI_Finalize();
    return sum != (is_parent ? 2 : 4);
}
