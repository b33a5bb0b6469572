/* Drawing from the seed, and printing results. */
#include "differential.h"
#include <stdarg.h>

static uint64_t state;
static unsigned steps;

void seed_draws(uint64_t seed) { state = seed << 32; }

/* SplitMix64. */
uint64_t draw(uint64_t bound) {
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) % bound;
}

bool chance(unsigned percent) { return draw(100) < percent; }

size_t draw_size(size_t most) {
    size_t size = chance(75) ? ONE_OF(1, 8, 24, 64, INJECT_MAX, 512, 4 * KIB)
                             : ONE_OF(9000, 12 * KIB, 16 * KIB, 32 * KIB, 44 * KIB, 64 * KIB, 256 * KIB, KIB * KIB);
    size = chance(80) ? size - 1 + draw(3) : draw(size);
    return size <= most ? size : draw(most + 1);
}

void step(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("# %u ", ++steps), vprintf(format, arguments), putchar('\n');
    va_end(arguments);
}

void result(const char *topic, const char *field, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("%u\t%s: %s\t", steps, topic, field), vprintf(format, arguments), putchar('\n');
    va_end(arguments);
}

#define NAMED(constant) {constant, #constant}
struct name { uint64_t value; const char *text; };

void result_code(const char *topic, const char *field, long code) {
    static const struct name names[] = {
        NAMED(FI_EAGAIN), NAMED(FI_EBADFLAGS), NAMED(FI_EBUSY), NAMED(FI_ECANCELED), NAMED(FI_EINVAL), NAMED(FI_ENODATA),
        NAMED(FI_ENOENT), NAMED(FI_ENOKEY), NAMED(FI_ENOMSG), NAMED(FI_ENOPROTOOPT), NAMED(FI_ENOSYS),
        NAMED(FI_EOPBADSTATE), NAMED(FI_ETIMEDOUT), NAMED(FI_ETOOSMALL), NAMED(FI_ETRUNC), NAMED(FI_EAVAIL),
    };
    for (size_t i = 0; i < COUNT(names); i++)
        if (code == -(long)names[i].value) return result(topic, field, "%s", names[i].text);
    result(topic, field, "%ld", code);
}

const char *flag_names(uint64_t flags) {
    static const struct name names[] = {
        NAMED(FI_MSG), NAMED(FI_TAGGED), NAMED(FI_RMA), NAMED(FI_ATOMIC), NAMED(FI_SEND), NAMED(FI_RECV), NAMED(FI_READ),
        NAMED(FI_WRITE), NAMED(FI_REMOTE_READ), NAMED(FI_REMOTE_WRITE), NAMED(FI_MULTI_RECV), NAMED(FI_REMOTE_CQ_DATA),
        NAMED(FI_MORE), NAMED(FI_PEEK), NAMED(FI_COMPLETION), NAMED(FI_INJECT), NAMED(FI_INJECT_COMPLETE),
        NAMED(FI_TRANSMIT_COMPLETE), NAMED(FI_DELIVERY_COMPLETE), NAMED(FI_SOURCE), NAMED(FI_DIRECTED_RECV),
        NAMED(FI_RMA_EVENT), NAMED(FI_LOCAL_COMM), NAMED(FI_REMOTE_COMM),
    };
    /* One line may name several sets. */
    static char texts[4][512];
    static size_t next;
    char *text = texts[next++ % COUNT(texts)], *end = text;
    for (size_t i = 0; i < COUNT(names); i++)
        if (flags & names[i].value) end += sprintf(end, "%s ", names[i].text), flags &= ~names[i].value;
    if (flags || end == text) sprintf(end, "%#lx", flags);
    else end[-1] = 0;
    return text;
}

/* FNV-1a. */
uint64_t checksum(const void *bytes, size_t length) {
    uint64_t sum = 0xcbf29ce484222325;
    for (size_t i = 0; i < length; i++) sum = (sum ^ ((const unsigned char *)bytes)[i]) * 0x100000001b3;
    return sum;
}

void give_up(const char *what, long code) {
    fprintf(stderr, "after step %u, %s: %s\n", steps, what, code ? fi_strerror(-code) : "it never came");
    _Exit(1);
}
