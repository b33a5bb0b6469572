/* The choices that a seed makes. */
#include "seeded.h"
#include <unistd.h>

generator plan, own;

/* SplitMix64. */
static uint64_t next(generator *from) {
    uint64_t bits = from->state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

void reseed(uint64_t seed, int round) {
    plan.state = next(&(generator){seed << 8 | round});
    own.state = next(&(generator){plan.state + rank + 1});
}

int below(generator *from, int bound) { return next(from) % bound; }

bool chance(generator *from, int percent) { return below(from, 100) < percent; }

int draw_length(int limit) {
    static const int thresholds[] = {0, 8, 24, 64, 512, 4 * KIB, 8 * KIB, 12 * KIB, 16 * KIB, 32 * KIB, 36 * KIB,
                                     44 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, MIB, 4 * MIB};
    for (;;) {
        int length = thresholds[below(&plan, COUNT(thresholds))], way = below(&plan, 10);
        if (way < 6) length += below(&plan, 3) - 1;
        else if (way < 8) length += below(&plan, 161) - 80; /* an MPI or a frame may add a header */
        else length = below(&plan, length + 1);
        if (length >= 0 && length <= limit) return length;
    }
}

void maybe_compute(int percent) {
    if (chance(&own, percent)) usleep(below(&own, chance(&own, 10) ? 3000 : 200));
}
