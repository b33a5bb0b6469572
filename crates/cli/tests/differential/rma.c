/* Rounds of reads and writes by one node on another's region. */
#include "differential.h"

enum { ACTIONS_MAX = 12, REMOTE_MAX = 4 };

static struct node *initiator, *target;
static uint64_t base, key;

static void decline_default(struct op *op, uint64_t flags) {
    op->entries_due = is_reported(op, flags);
    if (!op->entries_due && default_flags[TX] & FI_COMPLETION) op->topic = "transmit that declines a default completion";
}

/* Cuts a range into remote segments, which are listed from the last to the first. Returns how many. */
static size_t cut_up(uint64_t at, size_t length, struct fi_rma_iov *segments) {
    size_t count = 1 + draw(REMOTE_MAX);
    for (size_t i = 0; i < count; i++) {
        size_t own = i + 1 < count ? draw(length + 1) : length;
        length -= own, segments[i] = (struct fi_rma_iov){at + length, own, key};
    }
    return count;
}

/* Returns whether the target gets an entry. */
static bool write_bytes(size_t offset, size_t length) {
    enum form { WRITE, WRITEV, WRITEMSG, WRITEDATA, INJECT, INJECTDATA } form = draw(length <= INJECT_MAX ? 6 : 4);
    size_t segments = form == WRITEV || form == WRITEMSG ? 1 + draw(IOV_MAX_COUNT) : 1;
    struct op *op = new_op(initiator, TX, form < INJECT ? "write" : "injected write", length, segments);
    uint64_t flags = form == WRITEMSG ? draw_transmit_flags(length) : default_flags[TX], data = draw(UINT64_MAX), at = base + offset;
    struct fid_ep *ep = initiator->ep;
    fi_addr_t to = address_of(target, initiator);
    struct fi_rma_iov remote[REMOTE_MAX];
    struct fi_msg_rma message = {op->iov, NULL, op->segments, to, remote, cut_up(at, length, remote), op, data};
    void *bytes = op->iov->iov_base;
    fill_op(op);
    sprintf(op->call, "write of form %d, %zu bytes in %zu at %zu, %s", form, length, op->segments, offset, flag_names(flags));
    switch (form) {
        case WRITE: POST(fi_write(ep, bytes, length, NULL, to, at, key, op)); break;
        case WRITEV: POST(fi_writev(ep, op->iov, NULL, op->segments, to, at, key, op)); break;
        case WRITEMSG: POST(fi_writemsg(ep, &message, flags)); break;
        case WRITEDATA: POST(fi_writedata(ep, bytes, length, NULL, data, to, at, key, op)); break;
        case INJECT: POST(fi_inject_write(ep, bytes, length, to, at, key)); break;
        case INJECTDATA: POST(fi_inject_writedata(ep, bytes, length, data, to, at, key)); break;
    }
    if (form >= INJECT || flags & FI_INJECT) fill_op(op);
    if (form < INJECT) decline_default(op, flags);
    return form == WRITEDATA || form == INJECTDATA || flags & FI_REMOTE_CQ_DATA;
}

static void read_bytes(size_t offset, size_t length) {
    enum form { READ, READV, READMSG } form = draw(3);
    struct op *op = new_op(initiator, TX, "read", length, form == READ ? 1 : 1 + draw(IOV_MAX_COUNT));
    uint64_t flags = form == READMSG ? ONE_OF(0, FI_COMPLETION) : default_flags[TX], at = base + offset;
    struct fid_ep *ep = initiator->ep;
    fi_addr_t from = address_of(target, initiator);
    struct fi_rma_iov remote[REMOTE_MAX];
    struct fi_msg_rma message = {op->iov, NULL, op->segments, from, remote, cut_up(at, length, remote), op, 0};
    sprintf(op->call, "read of form %d, %zu bytes in %zu at %zu, %s", form, length, op->segments, offset, flag_names(flags));
    switch (form) {
        case READ: POST(fi_read(ep, op->iov->iov_base, length, NULL, from, at, key, op)); break;
        case READV: POST(fi_readv(ep, op->iov, NULL, op->segments, from, at, key, op)); break;
        case READMSG: POST(fi_readmsg(ep, &message, flags)); break;
    }
    decline_default(op, flags), op->bytes_due = length;
    /* A later write may overtake it. */
    await(op);
}

void rma_round(void) {
    target = &nodes[draw(node_count)], initiator = draw_peer(target);
    struct op *region = new_op(target, RX, "write's target", 1 + draw_size(SIZE_MAX), 1);
    uint64_t access = ONE_OF(FI_REMOTE_READ, FI_REMOTE_WRITE, FI_REMOTE_READ | FI_REMOTE_WRITE, FI_REMOTE_READ | FI_REMOTE_WRITE);
    uint64_t wanted = ONE_OF(0, 1, 1ull << 32, UINT64_MAX - 1);
    struct fi_mr_attr attr = {region->iov, 1, access, .requested_key = wanted};
    struct fid_mr *mr;
    fill_op(region), catch_remote_entries(region);
    sprintf(region->call, "a region of %zu bytes for %s", region->length, flag_names(access));
    switch (draw(3)) {
        case 0: MUST(fi_mr_reg(target->domain, region->iov->iov_base, region->length, access, 0, wanted, 0, &mr, NULL)); break;
        case 1: MUST(fi_mr_regv(target->domain, region->iov, 1, access, 0, wanted, 0, &mr, NULL)); break;
        default: MUST(fi_mr_regattr(target->domain, &attr, 0, &mr));
    }
    int mode = info->domain_attr->mr_mode;
    base = mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) ? (uintptr_t)region->iov->iov_base : 0, key = fi_mr_key(mr);
    step("registering");
    if (!(mode & (FI_MR_BASIC | FI_MR_PROV_KEY))) result("fi_mr_key", "value", "%lx", key);
    for (size_t actions = 1 + draw(ACTIONS_MAX); actions; actions--) {
        size_t length = chance(20) ? region->length : draw_size(region->length), offset = draw(region->length - length + 1);
        if (access == FI_REMOTE_READ || (access & FI_REMOTE_READ && chance(40))) read_bytes(offset, length);
        else region->entries_due += write_bytes(offset, length);
    }
    await(region), flush(initiator, target);
    end_round(target);
    MUST(fi_close(&mr->fid));
}
