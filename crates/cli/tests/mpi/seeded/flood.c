/* A round in which ranks start many sends, meet in a barrier, and only then receive. */
#include "seeded.h"

enum { TAGS = 5, SMALL_BYTES = 2 * MIB };

void flood(void) {
    int lengths[2], count = 1 + below(&plan, 1500);
    for (int i = 0; i < 2; i++) lengths[i] = draw_length(chance(&plan, 70) ? 5 * KIB : 65 * KIB);
    int most = SMALL_BYTES / (lengths[0] / 2 + lengths[1] / 2 + 1), senders = 1 + below(&plan, ranks);
    if (count > most) count = most;
    /* More than a receiver will keep for one peer, by their bytes or by their number. */
    if (chance(&plan, 8)) {
        bool by_bytes = chance(&plan, 60);
        lengths[0] = lengths[1] = by_bytes ? 4 * KIB - below(&plan, 2) * KIB : 8;
        count = (by_bytes ? 30000 : 150000) + below(&plan, 20000);
        senders = 1;
        if (!enabled[LARGE_FLOODS]) return;
    }
    int first = below(&plan, ranks), distance = 1 + below(&plan, ranks - 1), key = below(&plan, INT32_MAX / 2);
    int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
    int outgoing = (rank + first) % ranks < senders ? count : 0, incoming = (from + first) % ranks < senders ? count : 0;

    MPI_Request *requests = malloc(count * sizeof *requests);
    for (int i = 0; i < outgoing; i++) {
        MPI_Isend(contents(key + rank + i), lengths[i % 2], MPI_BYTE, to, i % TAGS, MPI_COMM_WORLD, &requests[i]);
        count_payload(to, lengths[i % 2]);
    }
    maybe_compute(30);
    MPI_Barrier(MPI_COMM_WORLD);

    struct buffer in = blank(lengths[0] > lengths[1] ? lengths[0] : lengths[1]);
    int source = chance(&own, 30) && enabled[WILDCARDS] ? MPI_ANY_SOURCE : from;
    bool any_tag = chance(&own, 30) && enabled[WILDCARDS];
    for (int i = 0; i < incoming; i++) {
        MPI_Status status;
        MPI_Recv(in.bytes, in.length, MPI_BYTE, source, any_tag ? MPI_ANY_TAG : i % TAGS, MPI_COMM_WORLD, &status);
        REQUIRE(status.MPI_SOURCE == from && status.MPI_TAG == i % TAGS && length_of(&status) == lengths[i % 2],
                "message %d of %d is out of order: it has %d bytes and tag %d", i, count, length_of(&status), status.MPI_TAG);
        check_buffer(&in, contents(key + from + i), lengths[i % 2], "a receive");
        memset(in.bytes, 0, lengths[i % 2]);
    }
    /* One by one, since MPICH's MPI_Waitall takes quadratic time. */
    for (int i = 0; i < outgoing; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    release(&in), free(requests);
}
