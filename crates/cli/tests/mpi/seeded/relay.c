/* A round of blocking calls alone. All ranks follow one list of messages, so the oldest unfinished one always has
 * both its sender and its receiver. */
#include "seeded.h"

void relay(void) {
    int limit = chance(&plan, 80) ? 65 * KIB : MIB + KIB;
    for (int hops = 1 + below(&plan, 24); hops; hops--) {
        const struct communicator *among = &communicators[below(&plan, communicator_count)];
        int from = below(&plan, among->size), to = (from + 1 + below(&plan, among->size - 1)) % among->size;
        int length = draw_length(limit), key = below(&plan, INT32_MAX), tag = below(&plan, 3), me = among->place[rank];
        bool both_ways = chance(&plan, 25), synchronous = chance(&plan, 25) && enabled[SYNCHRONOUS_SENDS];
        if (me != from && me != to) continue;

        int other = from + to - me, wanted = chance(&own, 30) && enabled[WILDCARDS] ? MPI_ANY_TAG : tag;
        struct buffer out = filled(length, key / 2 + me), in = blank(length + below(&own, 2));
        MPI_Status status;
        maybe_compute(10);
        if (both_ways)
            MPI_Sendrecv(out.bytes, length, MPI_BYTE, other, tag,
                         in.bytes, in.length, MPI_BYTE, other, wanted, among->handle, &status);
        else if (me == from) (synchronous ? MPI_Ssend : MPI_Send)(out.bytes, length, MPI_BYTE, to, tag, among->handle);
        else MPI_Recv(in.bytes, in.length, MPI_BYTE, from, wanted, among->handle, &status);
        release(&out);
        if (both_ways || me == from) count_payload(among->members[other], length);
        if (both_ways || me == to) {
            REQUIRE(status.MPI_SOURCE == other && status.MPI_TAG == tag && length_of(&status) == length,
                    "a receive took %d bytes with tag %d, where %d with tag %d were next",
                    length_of(&status), status.MPI_TAG, length, tag);
            check_buffer(&in, contents(key / 2 + other), length, "a receive");
        }
        release(&in);
    }
}
