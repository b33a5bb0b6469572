/* What the rounds of a seeded MPI program share. */
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))

enum { KIB = 1 << 10, MIB = 1 << 20, LENGTH_MAX = 5 * MIB, RANKS_MAX = 16, COMMUNICATORS_MAX = 3 };

/* What a run can leave out. The other choices of a seed's plan stay as they were. */
enum feature {
    EXCHANGES, RELAYS, FLOODS, LARGE_FLOODS, COLLECTIVES, WINDOWS, WILDCARDS, ANY_SOURCE_BESIDE_DIRECTED, PROBES,
    MATCHED_PROBES, CANCELS, WILDCARD_CANCELS, SYNCHRONOUS_SENDS, MATCHED_PROBES_OF_SYNCHRONOUS_SENDS,
    ACCUMULATES, SWAPS_IN_OWN_WINDOW, FEATURES
};
extern bool enabled[FEATURES];

/* Ranks are always those of MPI_COMM_WORLD, except in the calls themselves. */
extern int rank, ranks;

struct communicator {
    MPI_Comm handle;
    int size, members[RANKS_MAX];
    /* By world rank; -1 for one that is not a member. */
    int place[RANKS_MAX];
};
extern struct communicator communicators[COMMUNICATORS_MAX];
extern int communicator_count;

/* Bytes sent from an even rank to an odd one or back, which cross the library in every layout. */
extern long payload;

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

void exchange(void), relay(void), flood(void), collectives(void), windows(void);

/* random.c. Every rank makes the same draws from `plan`, so no draw from it may depend on the rank or on
 * timing. `own` is for the choices that need no agreement. */
typedef struct { uint64_t state; } generator;
extern generator plan, own;
void reseed(uint64_t seed, int round);
int below(generator *from, int bound);
bool chance(generator *from, int percent);
/* A length of at most `limit`, usually next to one at which a library changes its protocol. */
int draw_length(int limit);
/* Now and then stays outside MPI for a while. */
void maybe_compute(int percent);

/* buffers.c */
struct buffer {
    unsigned char *bytes;
    int length, offset;
    bool mapped;
};
void make_contents(void);
/* LENGTH_MAX bytes that depend on the key, the same on every rank. */
const unsigned char *contents(int key);
/* A new buffer, at any alignment, that holds a value which no contents have. */
struct buffer blank(int length);
struct buffer filled(int length, int key);
/* Overwrites it first, so that a library which still reads it sends wrong data. */
void release(struct buffer *buffer);
/* The buffer begins with that many bytes of `expected`, and is otherwise untouched, as are its surroundings. */
void check_buffer(const struct buffer *buffer, const unsigned char *expected, int length, const char *what);
int length_of(const MPI_Status *status);
void count_payload(int to, long length);
