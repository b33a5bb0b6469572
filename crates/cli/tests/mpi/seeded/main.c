/* Runs the MPI programs that a range of seeds stands for. Each is correct by the MPI standard, without relying
 * on buffering, and checks its own results. A seed fixes what is sent; what a rank does next also depends on
 * what has arrived, so a failure may need a few runs to show again.
 *
 * Usage: seeded FIRST END SECONDS_FOR_A_ROUND [FEATURE_TO_LEAVE_OUT...] */
#include "seeded.h"
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

int rank, ranks, communicator_count;
struct communicator communicators[COMMUNICATORS_MAX];
bool enabled[FEATURES];
long payload;

static const char *const feature_names[FEATURES] = {
    [EXCHANGES] = "exchanges", [RELAYS] = "relays", [FLOODS] = "floods", [LARGE_FLOODS] = "large-floods",
    [COLLECTIVES] = "collectives", [WINDOWS] = "windows", [WILDCARDS] = "wildcards",
    [ANY_SOURCE_BESIDE_DIRECTED] = "any-source-beside-directed", [PROBES] = "probes",
    [MATCHED_PROBES] = "matched-probes", [CANCELS] = "cancels", [WILDCARD_CANCELS] = "wildcard-cancels",
    [SYNCHRONOUS_SENDS] = "synchronous-sends", [MATCHED_PROBES_OF_SYNCHRONOUS_SENDS] = "matched-probes-of-synchronous-sends",
    [ACCUMULATES] = "accumulates", [SWAPS_IN_OWN_WINDOW] = "swaps-in-own-window",
};

static const struct kind {
    enum feature feature;
    void (*run)(void);
    int percent;
} kinds[] = {
    {EXCHANGES, exchange, 60}, {RELAYS, relay, 10}, {FLOODS, flood, 10}, {COLLECTIVES, collectives, 8}, {WINDOWS, windows, 12},
};

static char position[128] = "before the first seed: ";
static int patience;

void fail(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED %s%s\n", position, text);
    /* The launcher ends the other ranks. MPI_Abort could hang in a library that has gone wrong. */
    _exit(1);
}

static void on_signal(int number) {
    char line[256] = "FAILED ";
    strcat(strcat(line, position), number == SIGALRM ? "it hung\n" : "it crashed\n");
    if (write(STDERR_FILENO, line, strlen(line)) < 0 || number == SIGALRM) _exit(1);
    signal(number, SIG_DFL), raise(number);
}

static void on_error(MPI_Comm *communicator, int *code, ...) {
    char text[MPI_MAX_ERROR_STRING];
    (void)communicator;
    MPI_Error_string(*code, text, &(int){0});
    fail("%s", text);
}

static void begin_round(long seed, int round, const char *name) {
    snprintf(position, sizeof position, "seed %ld, round %d (%s), rank %d: ", seed, round, name, rank);
    alarm(patience);
}

/* The first is the world. Each other is a copy of it, or some of its ranks in another order. */
static void make_communicators(void) {
    communicator_count = 1 + below(&plan, COMMUNICATORS_MAX);
    for (int i = 0; i < communicator_count; i++) {
        struct communicator *it = &communicators[i];
        bool split = i && chance(&plan, 50);
        int order[RANKS_MAX];
        for (int member = 0; member < ranks; member++) {
            int other = split ? below(&plan, member + 1) : member;
            order[member] = member, order[member] = order[other], order[other] = member;
            it->place[member] = -1;
        }
        it->size = split ? 2 + below(&plan, ranks - 1) : ranks;
        for (int place = 0; place < it->size; place++) it->members[place] = order[place], it->place[order[place]] = place;
        if (split) MPI_Comm_split(MPI_COMM_WORLD, it->place[rank] < 0 ? MPI_UNDEFINED : 0, it->place[rank], &it->handle);
        else if (i) MPI_Comm_dup(MPI_COMM_WORLD, &it->handle);
        else it->handle = MPI_COMM_WORLD;
    }
}

static void run_seed(long seed) {
    begin_round(seed, 0, "communicators");
    reseed(seed, 0);
    make_communicators();
    for (int round = 1, rounds = 2 + below(&plan, 4); round <= rounds; round++) {
        reseed(seed, round);
        const struct kind *kind = kinds;
        for (int draw = below(&plan, 100); draw >= kind->percent; kind++) draw -= kind->percent;
        if (!enabled[kind->feature]) continue;
        begin_round(seed, round, feature_names[kind->feature]);
        kind->run();
        /* Keeps the next round's messages from this one's wildcards. */
        MPI_Barrier(MPI_COMM_WORLD);
    }
    for (int i = 1; i < communicator_count; i++)
        if (communicators[i].place[rank] >= 0) MPI_Comm_free(&communicators[i].handle);
}

static void leave_out(const char *name) {
    int feature = 0;
    while (feature < FEATURES && strcmp(name, feature_names[feature])) feature++;
    REQUIRE(feature < FEATURES, "no feature is named %s", name);
    enabled[feature] = false;
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 4, "usage: seeded FIRST END SECONDS_FOR_A_ROUND [FEATURE_TO_LEAVE_OUT...]");
    long first = atol(argv[1]), end = atol(argv[2]);
    patience = atoi(argv[3]);
    for (int feature = 0; feature < FEATURES; feature++) enabled[feature] = true;
    for (int i = 4; i < argc; i++) leave_out(argv[i]);
    make_contents();

    MPI_Errhandler handler;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    REQUIRE(ranks >= 2 && ranks <= RANKS_MAX, "it takes 2 to %d ranks", RANKS_MAX);
    MPI_Comm_create_errhandler(on_error, &handler), MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    const int signals[] = {SIGALRM, SIGSEGV, SIGBUS, SIGABRT};
    for (int i = 0; i < COUNT(signals); i++) signal(signals[i], on_signal);

    for (long seed = first; seed < end; seed++) run_seed(seed);

    begin_round(end - 1, 0, "finalizing");
    MPI_Allreduce(MPI_IN_PLACE, &payload, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    MPI_Errhandler_free(&handler);
    MPI_Finalize();
    if (!rank) printf("payload %ld\n", payload);
    return 0;
}
