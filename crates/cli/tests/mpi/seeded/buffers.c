/* Buffers that come and go, and what they should hold. */
#include "seeded.h"
#include <sys/mman.h>

enum { BLANK = 0, RELEASED = 0xff, MARGIN = 64, KEYS = 65521 };
static unsigned char source[LENGTH_MAX + KEYS];

void make_contents(void) {
    generator bytes = {0};
    for (size_t i = 0; i < sizeof source; i++) source[i] = 1 + below(&bytes, 254);
}

const unsigned char *contents(int key) { return source + key % KEYS; }

static size_t extent(const struct buffer *buffer) { return buffer->offset + buffer->length + MARGIN; }

struct buffer blank(int length) {
    /* A new mapping tends to get the address of the last one, with other pages behind it. */
    struct buffer buffer = {.length = length, .offset = MARGIN, .mapped = chance(&own, 10)};
    if (chance(&own, 30)) buffer.offset += below(&own, 64);
    unsigned char *start = buffer.mapped
        ? mmap(NULL, extent(&buffer), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        : calloc(extent(&buffer), 1);
    REQUIRE(start && start != MAP_FAILED, "no memory for a buffer of %d bytes", length);
    buffer.bytes = start + buffer.offset;
    return buffer;
}

struct buffer filled(int length, int key) {
    struct buffer buffer = blank(length);
    memcpy(buffer.bytes, contents(key), length);
    return buffer;
}

void release(struct buffer *buffer) {
    /* Through a volatile pointer, or the compiler would drop a store that only `free` follows. */
    static void *(*volatile const overwrite)(void *, int, size_t) = memset;
    unsigned char *start = buffer->bytes - buffer->offset;
    if (buffer->mapped) munmap(start, extent(buffer));
    else free(overwrite(start, RELEASED, extent(buffer)));
    buffer->bytes = NULL;
}

static bool is_blank(const unsigned char *bytes, int length) {
    return bytes[0] == BLANK && !memcmp(bytes, bytes + 1, length - 1);
}

void check_buffer(const struct buffer *buffer, const unsigned char *expected, int length, const char *what) {
    const unsigned char *bytes = buffer->bytes;
    if (length && memcmp(bytes, expected, length)) {
        int at = 0;
        while (at < length && bytes[at] == expected[at]) at++;
        fail("%s has wrong data from byte %d of %d", what, at, length);
    }
    REQUIRE(is_blank(bytes - MARGIN, MARGIN) && is_blank(bytes + length, buffer->length - length + MARGIN),
            "%s changed more than %d bytes of a buffer of %d", what, length, buffer->length);
}

int length_of(const MPI_Status *status) {
    int length;
    MPI_Get_count(status, MPI_BYTE, &length);
    return length;
}

void count_payload(int to, long length) {
    if (to % 2 != rank % 2) payload += length;
}
