/* Calls from a user-level thread, whose stack may be as small as 16 KiB. */
#include "harness.h"
#include <ucontext.h>

enum { LIMIT = 4 * KIB, PAINTED = 32 * KIB, STACK = 256 * KIB, PAINT = 0xa5, TAG = 1 };

static volatile unsigned char *top;
static size_t deepest;

/* Paints what lies below the caller's frame, but for a little that these two functions use themselves. */
__attribute__((noinline)) static void paint(void) {
    top = __builtin_frame_address(0);
    for (size_t depth = 128; depth < PAINTED; depth++) top[-depth] = PAINT;
}

__attribute__((noinline)) static void inspect(const char *call) {
    size_t depth = PAINTED - 1;
    while (depth > 128 && top[-depth] == PAINT) depth--;
    if (depth > deepest && (deepest = depth) > LIMIT) fprintf(stderr, "%s needs %zu bytes of stack\n", call, depth);
}

#define MEASURED(call) ({ paint(); long result_ = (long)(call); inspect(#call); result_; })

/* Naming them has the loader bind them at once. Binding at the first call takes much stack, but is not ours. */
void *volatile bound_early;
static void bind_early(void) { bound_early = fi_getinfo, bound_early = fi_fabric, bound_early = fi_tostr, bound_early = fi_dupinfo; }

struct side {
    struct node node;
    struct fid_mr *mr;
    char *bytes;
    fi_addr_t peer;
    int endings, errors;
};

static struct side sides[2];
static enum fi_threading threading;

static void open_side(struct side *side) {
    struct node *node = &side->node;
    struct fi_info *hints = hints_for((struct setup){.threading = threading});
    *side = (struct side){.bytes = pages(2 * LARGE)};
    MUST(MEASURED(fi_getinfo(FI_VERSION(1, 17), "localhost", NULL, FI_SOURCE, hints, &node->info)));
    CHECK(MEASURED(fi_tostr(node->info, FI_TYPE_INFO)) && MEASURED(fi_dupinfo(node->info)));
    MUST(MEASURED(fi_fabric(node->info->fabric_attr, &node->fabric, NULL)));
    MUST(MEASURED(fi_domain(node->fabric, node->info, &node->domain, NULL)));
    MUST(MEASURED(fi_av_open(node->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &node->av, NULL)));
    MUST(MEASURED(fi_cq_open(node->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD}, &node->cq, NULL)));
    MUST(MEASURED(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &node->local, NULL)));
    MUST(MEASURED(fi_endpoint(node->domain, node->info, &node->ep, NULL)));
    MUST(MEASURED(fi_ep_bind(node->ep, &node->av->fid, 0) || fi_ep_bind(node->ep, &node->local->fid, FI_WRITE)));
    MUST(MEASURED(fi_ep_bind(node->ep, &node->cq->fid, FI_TRANSMIT | FI_RECV) || fi_enable(node->ep)));
    MUST(MEASURED(fi_getname(&node->ep->fid, node->name, &(size_t){FI_NAME_MAX})));
    MUST(MEASURED(fi_mr_reg(node->domain, side->bytes, LARGE, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 7, 0, &side->mr, NULL)));
}

/* Makes progress in each of the ways that a program can, by turns. */
static void turn(void) {
    static unsigned turns;
    for (struct side *side = sides; side < sides + 2; side++) {
        struct fid_cq *cq = side->node.cq;
        struct fi_cq_err_entry entry = {0};
        if (turns % 5 == 2) MEASURED(fi_trywait(side->node.fabric, (struct fid *[]){&cq->fid}, 1));
        if (turns % 5 == 3) MEASURED(fi_cntr_read(side->node.local));
        if (turns % 5 == 4) MEASURED(fi_cntr_wait(side->node.local, 1 << 30, 0));
        long count = turns % 5 == 1 ? MEASURED(fi_cq_sread(cq, &entry, 1, NULL, 1)) : MEASURED(fi_cq_read(cq, &entry, 1));
        if (count == -FI_EAVAIL) count = MEASURED(fi_cq_readerr(cq, &entry, 0)), side->errors++;
        side->endings += count > 0;
    }
    turns++;
}

#define TURN_UNTIL(condition) for (double limit = now() + patience; !(condition); turn()) CHECK(now() < limit)
#define ENDS(side, call) ({ \
        long posted, before = (side)->endings; \
        TURN_UNTIL((posted = MEASURED(call)) != -FI_EAGAIN); \
        MUST(posted); \
        TURN_UNTIL((side)->endings > before); \
    })

static void use_the_library(void) {
    struct side *a = sides, *b = sides + 1;
    open_side(a), open_side(b);
    struct fid_ep *ours = a->node.ep, *theirs = b->node.ep;
    EXPECT(MEASURED(fi_av_insert(a->node.av, b->node.name, 1, &a->peer, 0, NULL)), 1);
    EXPECT(MEASURED(fi_av_insert(b->node.av, a->node.name, 1, &b->peer, 0, NULL)), 1);
    char *out = a->bytes + LARGE, *in = b->bytes + LARGE;
    for (size_t length = 8; length <= LARGE; length *= 8) {
        int received = b->endings;
        MUST(MEASURED(fi_trecv(theirs, in, length, NULL, b->peer, TAG, 0, b)));
        ENDS(a, fi_tsend(ours, out, length, NULL, a->peer, TAG, a));
        TURN_UNTIL(b->endings > received);
        /* Now the message comes first, and is peeked at. */
        MUST(MEASURED(fi_tsend(ours, out, length, NULL, a->peer, TAG, a)));
        ENDS(b, fi_trecvmsg(theirs, &(struct fi_msg_tagged){.addr = FI_ADDR_UNSPEC, .tag = TAG, .context = b}, FI_PEEK | FI_COMPLETION));
        ENDS(b, fi_trecv(theirs, in, length, NULL, FI_ADDR_UNSPEC, TAG, 0, b));
        ENDS(a, fi_read(ours, out, length, NULL, a->peer, 0, 7, a));
        ENDS(a, fi_write(ours, out, length, NULL, a->peer, 0, 7, a));
    }
    ENDS(a, fi_fetch_atomic(ours, out, 4, NULL, out + 64, NULL, a->peer, 0, 7, FI_DOUBLE, FI_SUM, a));
    /* Several segments, one of them in a region that is probed. */
    struct fid_mr *everything;
    MUST(MEASURED(fi_mr_reg(b->node.domain, NULL, SIZE_MAX, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 8, 0, &everything, NULL)));
    for (size_t length = 8; length < LARGE; length *= 256) {
        struct fi_rma_iov two[] = {{0, length, 7}, {(uintptr_t)in, length, 8}};
        struct fi_msg_rma message = {&(struct iovec){out, 2 * length}, NULL, 1, a->peer, two, 2, a, 0};
        ENDS(a, fi_writemsg(ours, &message, FI_COMPLETION)), ENDS(a, fi_readmsg(ours, &message, FI_COMPLETION));
    }
    struct fi_rma_ioc elements[] = {{0, 1, 7}, {(uintptr_t)in, 1, 8}};
    struct fi_msg_atomic sum = {&(struct fi_ioc){out, 2}, NULL, 1, a->peer, elements, 2, FI_LONG_DOUBLE_COMPLEX, FI_SUM, a, 0};
    ENDS(a, fi_atomicmsg(ours, &sum, FI_COMPLETION));
    for (int i = 0; i < 50; i++) TURN_UNTIL(MEASURED(fi_tinject(ours, out, 64, a->peer, TAG + 1)) != -FI_EAGAIN);
    for (int i = 0; i < 10; i++) turn();
    EXPECT(a->errors, 0);

    /* Failures, with their lines in the log. */
    EXPECT(MEASURED(fi_tsend(ours, out, 8, NULL, 99, TAG, a)), -FI_EINVAL);
    MUST(MEASURED(fi_trecv(ours, out, 8, NULL, a->peer, TAG, 0, a)));
    ENDS(a, fi_cancel(&ours->fid, a));
    MUST(MEASURED(fi_close(&b->mr->fid)));
    ENDS(a, fi_read(ours, out, 8, NULL, a->peer, 0, 7, a));
    MUST(MEASURED(fi_tsend(ours, out, LARGE, NULL, a->peer, TAG + 2, a)));
    ENDS(a, fi_close(&theirs->fid));
    ENDS(a, fi_tsend(ours, out, 8, NULL, a->peer, TAG, a));
    EXPECT(a->errors, 4);
    MUST(MEASURED(fi_av_remove(a->node.av, &a->peer, 1, 0)));
    MUST(MEASURED(fi_close(&ours->fid)));
}

SCENARIO(no_call_needs_more_than_4_kib_of_stack) {
    setenv("FI_LOG_LEVEL", "debug", 1), bind_early();
    for (int round = 0; round < 2; round++) {
        static ucontext_t thread, user_level;
        threading = round ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
        getcontext(&user_level);
        user_level.uc_stack = (stack_t){.ss_sp = pages(STACK), .ss_size = STACK}, user_level.uc_link = &thread;
        makecontext(&user_level, use_the_library, 0), swapcontext(&thread, &user_level);
    }
    fprintf(stderr, "the deepest call needs %zu bytes\n", deepest);
    CHECK(deepest <= LIMIT);
}
