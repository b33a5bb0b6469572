/* Buffers that are only partly there, as when a mapped file has been truncated. On TCP the kernel finds that. */
#include "harness.h"

enum { TAG = 1, PAGE = 64 * KIB };

/* Touching any byte from `good` on would raise SIGBUS. */
static char *truncated(size_t length, size_t good) {
    int file = memfd_create("truncated", 0);
    MUST(ftruncate(file, good));
    char *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(bytes != MAP_FAILED && !close(file));
    return bytes;
}

/* Two endpoints in this process, which take turns to make progress. */
static struct node *sender, *receiver;
static fi_addr_t to;

static int ending(struct op *op) {
    UNTIL(sender, (pump(receiver), op->endings));
    return op->entry.err;
}

static void open_both(void) {
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    sender = open_node((struct setup){0}), receiver = open_node((struct setup){0});
    to = insert(sender, receiver->name);
    /* Traffic earns the credit with which long messages leave at once. */
    for (int i = 0; i < 30; i++) {
        static char bytes[MIB];
        struct op sent = {0}, received = {0};
        MUST(fi_trecv(receiver->ep, bytes, MIB, NULL, FI_ADDR_UNSPEC, TAG, 0, &received));
        MUST(fi_tsend(sender->ep, bytes, MIB, NULL, to, TAG, &sent));
        CHECK(!ending(&sent) && !ending(&received));
    }
}

/* Short messages on either side of a bad operation, all of which must arrive in order. */
struct neighbours { struct op sends[8]; int numbers[8]; };

static void send_half(struct neighbours *all, int first) {
    for (int i = first; i < first + 4; i++)
        all->numbers[i] = i, POST(sender, fi_tsend(sender->ep, &all->numbers[i], sizeof i, NULL, to, TAG + 1, &all->sends[i]));
}

static void check_all(struct neighbours *all) {
    for (int i = 0, number; i < 8; i++) {
        struct op received = {0};
        MUST(fi_trecv(receiver->ep, &number, sizeof number, NULL, FI_ADDR_UNSPEC, TAG + 1, 0, &received));
        CHECK(!ending(&all->sends[i]) && !ending(&received) && number == i);
    }
}

#define AMONG_OTHERS(post) ({ struct neighbours all = {0}; send_half(&all, 0); POST(sender, post); send_half(&all, 4), check_all(&all); })

SCENARIO(an_unreadable_buffer_fails_only_its_own_operation) {
    open_both();
    struct window window, bad_window;
    const size_t cases[][2] = {{PAGE, 0}, {4 * PAGE, 3 * PAGE}, {4 * PAGE + 1, 4 * PAGE}, {LARGE, 0}, {LARGE, LARGE - PAGE}};
    struct fid_mr *mr = expose(receiver, pages(LARGE), LARGE, FI_REMOTE_WRITE, &window);
    for (size_t i = 0; i < COUNT(cases); i++) {
        size_t length = cases[i][0];
        char *bad = truncated(length, cases[i][1]), *in = pages(length);
        struct op sent = {0}, resent = {0}, received = {0}, written = {0}, read = {0};
        MUST(fi_trecv(receiver->ep, in, length, NULL, FI_ADDR_UNSPEC, TAG, 0, &received));
        AMONG_OTHERS(fi_tsend(sender->ep, bad, length, NULL, to, TAG, &sent));
        EXPECT(ending(&sent), FI_EFAULT);
        /* The receive has not taken the broken message for a whole one. */
        POST(sender, fi_tsend(sender->ep, patterned(length, i), length, NULL, to, TAG, &resent));
        CHECK(!ending(&resent) && !ending(&received) && has_pattern(in, length, i));

        AMONG_OTHERS(fi_write(sender->ep, bad, length, NULL, to, 0, window.key, &written));
        EXPECT(ending(&written), FI_EFAULT);
        struct fid_mr *bad_mr = expose(receiver, bad, length, FI_REMOTE_READ, &bad_window);
        AMONG_OTHERS(fi_read(sender->ep, in, length, NULL, to, 0, bad_window.key, &read));
        EXPECT(ending(&read), FI_EFAULT);
        MUST(fi_close(&bad_mr->fid));
    }
    MUST(fi_close(&mr->fid)), close_node(sender), close_node(receiver);
}

SCENARIO(an_unwritable_buffer_fails_only_its_own_operation) {
    open_both();
    struct window window, bad_window;
    char *out = pages(LARGE);
    struct fid_mr *mr = expose(receiver, out, LARGE, FI_REMOTE_READ, &window);
    for (size_t length = 4 * PAGE; length <= LARGE; length *= 8) {
        /* The start of a chunk is copied by the library itself, so the hole is well inside one. */
        char *bad = truncated(length, 3 * PAGE);
        struct op sent = {0}, received = {0}, written = {0}, read = {0};
        MUST(fi_trecv(receiver->ep, bad, length, NULL, FI_ADDR_UNSPEC, TAG, 0, &received));
        AMONG_OTHERS(fi_tsend(sender->ep, out, length, NULL, to, TAG, &sent));
        CHECK(ending(&received) == FI_EFAULT && !ending(&sent));

        AMONG_OTHERS(fi_read(sender->ep, bad, length, NULL, to, 0, window.key, &read));
        EXPECT(ending(&read), FI_EFAULT);
        struct fid_mr *bad_mr = expose(receiver, bad, length, FI_REMOTE_WRITE, &bad_window);
        AMONG_OTHERS(fi_write(sender->ep, out, length, NULL, to, 0, bad_window.key, &written));
        EXPECT(ending(&written), FI_EFAULT);
        MUST(fi_close(&bad_mr->fid));
    }
    MUST(fi_close(&mr->fid)), close_node(sender), close_node(receiver);
}
