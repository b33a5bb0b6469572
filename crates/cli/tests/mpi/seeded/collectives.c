/* A round of nonblocking collectives, which are under way together on several communicators. */
#include "seeded.h"

enum { CALLS_MAX = 4 };

struct call {
    enum { BROADCAST, ALL_TO_ALL, REDUCE, CALL_KINDS } kind;
    const struct communicator *among;
    int length, key, root;
    struct buffer out, in;
};

static void start(struct call *call, MPI_Request *request) {
    int me = call->among->place[rank], length = call->length, parts = call->kind == ALL_TO_ALL ? call->among->size : 1;
    MPI_Comm handle = call->among->handle;
    call->out = filled(length * parts, call->key + me);
    call->in = call->kind == BROADCAST && me == call->root ? filled(length, call->key + me) : blank(length * parts);
    if (call->kind == BROADCAST) MPI_Ibcast(call->in.bytes, length, MPI_BYTE, call->root, handle, request);
    else if (call->kind == ALL_TO_ALL)
        MPI_Ialltoall(call->out.bytes, length, MPI_BYTE, call->in.bytes, length, MPI_BYTE, handle, request);
    else MPI_Iallreduce(call->out.bytes, call->in.bytes, length, MPI_BYTE, MPI_BXOR, handle, request);
}

static void check(struct call *call) {
    int length = call->length;
    unsigned char *expected = calloc(call->in.length + 1, 1);
    for (int member = 0; member < call->among->size; member++) {
        const unsigned char *given = contents(call->key + member);
        if (call->kind == BROADCAST && member == call->root) memcpy(expected, given, length);
        if (call->kind == ALL_TO_ALL) memcpy(expected + member * length, given + call->among->place[rank] * length, length);
        for (int i = 0; call->kind == REDUCE && i < length; i++) expected[i] ^= given[i];
    }
    const char *names[] = {"a broadcast", "an all-to-all", "a reduction"};
    check_buffer(&call->in, expected, call->in.length, names[call->kind]);
    release(&call->out), release(&call->in), free(expected);
}

void collectives(void) {
    struct call calls[CALLS_MAX];
    MPI_Request requests[CALLS_MAX];
    int started = 0;
    for (int left = 1 + below(&plan, CALLS_MAX); left; left--) {
        struct call *call = &calls[started];
        call->kind = below(&plan, CALL_KINDS);
        call->among = &communicators[below(&plan, communicator_count)];
        call->length = draw_length(257 * KIB);
        call->key = below(&plan, INT32_MAX / 2);
        call->root = below(&plan, call->among->size);
        maybe_compute(20);
        if (call->among->place[rank] >= 0) start(call, &requests[started++]);
    }
    for (int left = started, ended; left; left--) {
        MPI_Waitany(started, requests, &ended, MPI_STATUS_IGNORE);
        check(&calls[ended]);
    }
}
