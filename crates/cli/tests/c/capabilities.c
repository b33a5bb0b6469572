/* Opens and uses combinations of capabilities. offerings.h is made from the table that fi_getinfo offers from,
 * so a capability that has no use_ function here does not compile. */
#include "harness.h"
#include "offerings.h"
#include <rdma/fi_trigger.h>

/* The endpoint under test and a partner that has every capability. They share a domain and a queue. */
static struct node *me;
static struct fid_ep *subject, *partner, *receiver;
static fi_addr_t subject_addr, partner_addr;
static char partner_name[FI_NAME_MAX];
static uint64_t caps, target;
static struct window window;
static struct fid_mr *region;

#define HAS(wanted) ((caps & (wanted)) == (wanted))

/* Sends one word with CQ data, and returns the receive. */
static struct op pass(uint64_t kind, bool inward, fi_addr_t source, uint64_t flags) {
    struct fid_ep *from = inward ? partner : subject, *to = inward ? receiver : partner;
    fi_addr_t addr = inward ? subject_addr : partner_addr;
    uint64_t out = 5, in = 0;
    struct iovec iov = {&out, 8};
    struct op sent = {0}, got = {0};
    flags |= FI_REMOTE_CQ_DATA;
    MUST(kind == FI_MSG ? fi_recv(to, &in, 8, NULL, source, &got) : fi_trecv(to, &in, 8, NULL, source, 9, 0, &got));
    MUST(kind == FI_MSG ? fi_sendmsg(from, &(struct fi_msg){&iov, NULL, 1, addr, &sent, 7}, flags)
                        : fi_tsendmsg(from, &(struct fi_msg_tagged){&iov, NULL, 1, addr, 9, 0, &sent, 7}, flags));
    await(me, &got), MUST(await(me, &sent));
    CHECK(in == 5 && got.entry.flags & kind);
    return got;
}

static void messages(uint64_t kinds, uint64_t sides) {
    for (uint64_t kind = FI_MSG; kind <= FI_TAGGED; kind += FI_TAGGED - FI_MSG) {
        if (caps & kinds & kind && caps & sides & FI_SEND) MUST(pass(kind, false, FI_ADDR_UNSPEC, 0).entry.err);
        if (caps & kinds & kind && caps & sides & FI_RECV) MUST(pass(kind, true, FI_ADDR_UNSPEC, 0).entry.err);
    }
}

static void access_once(uint64_t kind, uint64_t side) {
    bool inward = side & (FI_REMOTE_READ | FI_REMOTE_WRITE), reads = side & (FI_READ | FI_REMOTE_READ);
    struct fid_ep *ep = inward ? partner : subject;
    fi_addr_t addr = inward ? subject_addr : partner_addr;
    uint64_t before = target, next = before + 1, one = 1, in = 0;
    struct op op = {0};
    if (kind == FI_RMA && reads) MUST(fi_read(ep, &in, 8, NULL, addr, window.base, window.key, &op));
    else if (kind == FI_RMA) MUST(fi_write(ep, &next, 8, NULL, addr, window.base, window.key, &op));
    else if (reads) MUST(fi_fetch_atomic(ep, NULL, 1, NULL, &in, NULL, addr, window.base, window.key, FI_UINT64, FI_ATOMIC_READ, &op));
    else MUST(fi_atomic(ep, &one, 1, NULL, addr, window.base, window.key, FI_UINT64, FI_SUM, &op));
    CHECK(!await(me, &op) && (reads ? in == before : target == next));
}

static void one_sided(uint64_t kinds, uint64_t sides) {
    for (uint64_t kind = FI_RMA; kind <= FI_ATOMIC; kind += FI_ATOMIC - FI_RMA)
        for (uint64_t side = FI_READ; side <= FI_REMOTE_WRITE; side <<= 1)
            if (caps & kinds & kind && caps & sides & side & ~(FI_SEND | FI_RECV)) access_once(kind, side);
}

/* A kind of message that the endpoint has on this side, or 0. */
static uint64_t any_message(uint64_t side) { return !HAS(side) ? 0 : HAS(FI_MSG) ? FI_MSG : caps & FI_TAGGED; }

static void use_FI_MSG(void) { messages(FI_MSG, caps); }
static void use_FI_TAGGED(void) { messages(FI_TAGGED, caps); }
static void use_FI_SEND(void) { messages(caps, FI_SEND); }
static void use_FI_RECV(void) { messages(caps, FI_RECV); }
static void use_FI_RMA(void) { one_sided(FI_RMA, caps); }
static void use_FI_ATOMIC(void) { one_sided(FI_ATOMIC, caps); }
static void use_FI_READ(void) { one_sided(caps, FI_READ); }
static void use_FI_WRITE(void) { one_sided(caps, FI_WRITE); }
static void use_FI_REMOTE_READ(void) { one_sided(caps, FI_REMOTE_READ); }
static void use_FI_REMOTE_WRITE(void) { one_sided(caps, FI_REMOTE_WRITE); }
/* The scenario's path stands for each: shared memory is local, and TCP is what reaches other hosts. */
static void use_FI_LOCAL_COMM(void) { messages(caps, caps); }
static void use_FI_REMOTE_COMM(void) { one_sided(caps, caps); }

static void use_FI_REMOTE_CQ_DATA(void) {
    if (any_message(FI_SEND)) EXPECT(pass(any_message(FI_SEND), false, FI_ADDR_UNSPEC, 0).entry.data, 7);
    if (any_message(FI_RECV)) EXPECT(pass(any_message(FI_RECV), true, FI_ADDR_UNSPEC, 0).entry.data, 7);
}

static void use_FI_FENCE(void) {
    if (any_message(FI_SEND)) MUST(pass(any_message(FI_SEND), false, FI_ADDR_UNSPEC, FI_FENCE).entry.err);
}

static void use_FI_MULTI_RECV(void) {
    if (!HAS(FI_MSG | FI_RECV)) return;
    struct op op = {0};
    char in[4];
    MUST(fi_setopt(&subject->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){2}, sizeof(size_t)));
    MUST(fi_recvmsg(receiver, &(struct fi_msg){&(struct iovec){in, 4}, NULL, 1, FI_ADDR_UNSPEC, &op, 0}, FI_MULTI_RECV));
    POST(me, fi_inject(partner, "ab", 2, subject_addr)), POST(me, fi_inject(partner, "cd", 2, subject_addr));
    CHECK(!await(me, &op) && op.parts == 2 && !memcmp(in, "abcd", 4));
}

static void use_FI_DIRECTED_RECV(void) {
    uint64_t kind = any_message(FI_RECV);
    struct op other = {0};
    if (!kind) return;
    MUST(kind == FI_MSG ? fi_recv(receiver, NULL, 0, NULL, subject_addr, &other) : fi_trecv(receiver, NULL, 0, NULL, subject_addr, 9, 0, &other));
    MUST(pass(kind, true, partner_addr, 0).entry.err);
    CHECK(!fi_cancel(&receiver->fid, &other) && await(me, &other) == FI_ECANCELED);
}

static void use_FI_SOURCE(void) {
    if (any_message(FI_RECV)) EXPECT(pass(any_message(FI_RECV), true, FI_ADDR_UNSPEC, 0).source, partner_addr);
}

static void use_FI_SOURCE_ERR(void) {
    if (!any_message(FI_RECV)) return;
    MUST(fi_av_remove(me->av, &partner_addr, 1, 0));
    struct fi_cq_err_entry entry = pass(any_message(FI_RECV), true, FI_ADDR_UNSPEC, 0).entry;
    CHECK(entry.err == FI_EADDRNOTAVAIL && entry.len == 8 && !memcmp(entry.err_data, partner_name, offsetof(struct sockaddr_in, sin_zero)));
    partner_addr = insert(me, entry.err_data);
}

static void use_FI_AV_USER_ID(void) {
    if (!any_message(FI_RECV) || !HAS(FI_SOURCE)) return;
    fi_addr_t id = 0xabc0;
    CHECK(fi_av_insert(me->av, partner_name, 1, &id, FI_AV_USER_ID, NULL) == 1 && id == partner_addr);
    EXPECT(pass(any_message(FI_RECV), true, FI_ADDR_UNSPEC, 0).source, 0xabc0);
    /* An identifier goes with the last insertion. */
    MUST(fi_av_remove(me->av, (fi_addr_t[]){id, id}, 2, 0));
    partner_addr = insert(me, partner_name);
}

static void use_FI_RMA_EVENT(void) {
    if (!HAS(FI_REMOTE_WRITE) || !(caps & (FI_RMA | FI_ATOMIC))) return;
    uint64_t before = fi_cntr_read(me->remote);
    access_once(HAS(FI_RMA) ? FI_RMA : FI_ATOMIC, FI_REMOTE_WRITE);
    EXPECT(fi_cntr_read(me->remote), before + 1);
}

static void use_FI_TRIGGER(void) {
    if (!HAS(FI_MSG | FI_SEND)) return;
    struct op sent = {0}, got = {0};
    struct fi_op_msg send = {subject, {.addr = partner_addr, .context = &sent}, FI_COMPLETION};
    struct fi_deferred_work work = {.threshold = fi_cntr_read(me->local) + fi_cntr_readerr(me->local) + 1, .triggering_cntr = me->local, .op_type = FI_OP_SEND, .op.msg = &send};
    MUST(fi_recv(partner, NULL, 0, NULL, FI_ADDR_UNSPEC, &got)), MUST(fi_control(&me->domain->fid, FI_QUEUE_WORK, &work));
    CHECK(!pump(me) && !fi_cntr_add(me->local, 1) && !await(me, &got) && !await(me, &sent));
}

/* These two are of other objects than the endpoint, which only has to work beside them. */
static void use_FI_SHARED_AV(void) { messages(caps, caps); }
static void use_FI_NAMED_RX_CTX(void) { one_sided(caps, caps); }

static void introduce(enum fi_ep_type type) {
    char name[FI_NAME_MAX];
    if (type != FI_EP_MSG) {
        partner = add_endpoint(me, partner_name);
        MUST(fi_getname(&subject->fid, name, &(size_t){sizeof name}));
        subject_addr = insert(me, name), partner_addr = insert(me, partner_name);
        return;
    }
    MUST(fi_connect(subject, me->name, NULL, 0));
    struct fi_info *request = next_event(me).info;
    MUST(fi_accept(partner = endpoint_for(me, request), NULL, 0)), fi_freeinfo(request);
    CHECK(next_event(me).kind == FI_CONNECTED && next_event(me).kind == FI_CONNECTED);
}

static void exercise(struct setup setup, uint64_t asked, uint64_t offered) {
    struct fi_info *hints = hints_for(setup), *info;
    hints->caps = asked;
    int refusal = fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, hints, &info);
    fi_freeinfo(hints);
    EXPECT(refusal, asked & ~offered ? -FI_ENODATA : 0);
    if (refusal) return;
    caps = info->caps;
    CHECK(HAS(asked) && !(caps & ~offered));
    if (setup.shared_receives) MUST(fi_srx_context(me->domain, info->rx_attr, &me->srx, NULL));
    subject = endpoint_for(me, info), receiver = me->srx ? me->srx : subject, me->srx = NULL;
    introduce(setup.type);
#define USE(capability) if (caps & capability) use_##capability();
    EACH_CAPABILITY(USE)
    MUST(fi_close(&subject->fid)), MUST(fi_close(&partner->fid));
    if (setup.shared_receives) MUST(fi_close(&receiver->fid));
    if (setup.type != FI_EP_MSG) MUST(fi_av_remove(me->av, (fi_addr_t[]){subject_addr, partner_addr}, 2, 0));
    fi_freeinfo(info);
}

/* All the combinations take minutes, so it steps through them by a prime. RIPSTOP_TEST_STRIDE=1 takes each. */
SCENARIO(every_capability_works_in_combination) {
    may_be_relayed("each endpoint closes after a few words");
    const struct { enum fi_ep_type type; uint64_t caps; } offerings[] = {OFFERINGS};
    unsigned stride = getenv("RIPSTOP_TEST_STRIDE") ? atoi(getenv("RIPSTOP_TEST_STRIDE")) : (40100 / scaled(100)) | 1, step = 0;
    for (size_t row = 0; row < COUNT(offerings); row++) {
        struct setup setup = {.type = offerings[row].type, .counters = true};
        me = setup.type == FI_EP_MSG ? listening_node(setup) : open_node(setup);
        region = expose(me, &target, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
        /* Every answer has these two, asked for or not. */
        uint64_t choices = offerings[row].caps & ~(FI_LOCAL_COMM | FI_REMOTE_COMM), asked = 0;
        do {
            if (step++ % stride && asked && asked != choices) continue;
            for (int shared = 0; shared < 2; shared++) {
                setup.shared_receives = shared;
                exercise(setup, asked, offerings[row].caps & ~(shared ? NEEDS_OWN_RECEIVES : 0));
            }
        } while ((asked = (asked - choices) & choices));
        MUST(fi_close(&region->fid));
        close_node(me);
    }
}
