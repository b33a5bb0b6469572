/* A round's operations: their buffers, waiting for them, and tracing their entries. */
#include "differential.h"
#include <time.h>

enum { OPS_MAX = 128, GAP = 3 };
/* No other tag has this bit, and no receive ignores it. */
static const uint64_t FLUSH_TAG = 1ull << 62;

static struct op ops[OPS_MAX];
static size_t op_count;
static struct op *remote_entries;

struct op *new_op(struct node *node, enum side side, const char *topic, size_t length, size_t segments) {
    if (op_count == OPS_MAX) give_up("a round", -FI_ENOSPC);
    if (segments > length) segments = length ? length : 1;
    struct op *op = &ops[op_count++];
    *op = (struct op){.node = node, .side = side, .topic = topic, .length = length, .segments = segments};
    op->span = length + (segments + 1) * GAP;
    unsigned char *end = (op->memory = calloc(1, op->span)) + op->span;
    /* No segment is empty, since stock takes one for the end of the buffer. */
    for (size_t i = 0; i < segments; i++) {
        size_t later = segments - 1 - i, part = later ? 1 + draw(length - later) : length;
        op->iov[i] = (struct iovec){end -= GAP + part, part};
        length -= part;
    }
    return op;
}

void fill(void *bytes, size_t length) {
    size_t start = draw(251);
    for (size_t i = 0; i < length; i++) ((unsigned char *)bytes)[i] = 1 + (start + i) % 251;
}

void fill_op(struct op *op) {
    for (size_t i = 0; i < op->segments; i++) fill(op->iov[i].iov_base, op->iov[i].iov_len);
}

bool is_reported(const struct op *op, uint64_t flags) { return !op->node->selective[op->side] || flags & FI_COMPLETION; }

uint64_t draw_transmit_flags(size_t length) {
    uint64_t flags = ONE_OF(0, FI_COMPLETION);
    flags |= ONE_OF(0, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE);
    if (chance(30)) flags |= FI_REMOTE_CQ_DATA;
    if (chance(15)) flags |= FI_MORE;
    return length <= INJECT_MAX && chance(30) ? flags | FI_INJECT : flags;
}

void catch_remote_entries(struct op *op) { remote_entries = op; }

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void keep(struct node *node, enum side side, struct entry entry) {
    struct op *op = entry.fields.op_context ? entry.fields.op_context : remote_entries;
    if (!op || op->node != node || op->entry_count == ENTRIES_MAX) give_up("an entry of no operation", -FI_EOTHER);
    entry.on_transmit_queue = side == TX;
    op->entries[op->entry_count++] = entry;
}

static void read_queue(struct node *node, enum side side) {
    static const size_t sizes[] = {
        [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
        [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
        [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
        [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
    };
    /* How often it is called depends on timing, so this must not draw. */
    static unsigned reads;
    struct fi_cq_tagged_entry batch[5];
    fi_addr_t sources[COUNT(batch)];
    size_t room = 1 + ++reads % COUNT(batch), size = sizes[node->format];
    long count = node->may_block && reads % 7 == 0 ? fi_cq_sreadfrom(node->cqs[side], batch, room, sources, NULL, 0)
                                                   : fi_cq_readfrom(node->cqs[side], batch, room, sources);
    struct entry entry = {0};
    if (count == -FI_EAVAIL) MUST(fi_cq_readerr(node->cqs[side], &entry.fields, 0) - 1), keep(node, side, entry);
    else if (count < 0 && count != -FI_EAGAIN) give_up("fi_cq_readfrom", count);
    for (long i = 0; i < count; i++) {
        memcpy(&entry.fields, (char *)batch + i * size, size), entry.source = sources[i];
        keep(node, side, entry);
    }
}

void pump(void) {
    for (struct node *node = nodes; node < nodes + node_count; node++) {
        if (node->cqs[TX]) read_queue(node, TX);
        if (node->cqs[RX] != node->cqs[TX]) read_queue(node, RX);
    }
}

static bool has_landed(const struct op *op) {
    size_t left = op->bytes_due;
    const struct iovec *segment = op->iov;
    for (; left > segment->iov_len; segment++) left -= segment->iov_len;
    return !left || ((volatile unsigned char *)segment->iov_base)[left - 1];
}

static bool is_released(const struct op *op) {
    for (size_t i = 0; i < op->entry_count; i++)
        if (op->entries[i].fields.flags & FI_MULTI_RECV) return true;
    return false;
}

void await(struct op *op) { UNTIL(op->entry_count >= op->entries_due && has_landed(op) && (!op->multi || is_released(op))); }

void flush(struct node *from, struct node *to) {
    struct op sent = {.node = from, .entries_due = 1}, received = {.node = to, .entries_due = 1};
    struct iovec iov = {&(char){0}, 1};
    fi_addr_t address = address_of(to, from);
    if (caps & FI_TAGGED) {
        POST(fi_trecvmsg(to->ep, &(struct fi_msg_tagged){&iov, NULL, 1, FI_ADDR_UNSPEC, FLUSH_TAG, 0, &received, 0}, FI_COMPLETION));
        POST(fi_tsendmsg(from->ep, &(struct fi_msg_tagged){&iov, NULL, 1, address, FLUSH_TAG, 0, &sent, 0}, FI_COMPLETION));
    } else {
        POST(fi_recvmsg(to->receives, &(struct fi_msg){&iov, NULL, 1, FI_ADDR_UNSPEC, &received, 0}, FI_COMPLETION));
        POST(fi_sendmsg(from->ep, &(struct fi_msg){&iov, NULL, 1, address, &sent, 0}, FI_COMPLETION));
    }
    await(&sent), await(&received);
}

static void trace_entry(const struct op *op, const char *topic, const struct entry *entry) {
    const struct fi_cq_err_entry *fields = &entry->fields;
    enum fi_cq_format format = fields->err ? FI_CQ_FORMAT_TAGGED : op->node->format;
    result_code(topic, "err", -fields->err);
    result(topic, "on the transmit queue", "%d", entry->on_transmit_queue);
    if (format >= FI_CQ_FORMAT_MSG) result(topic, "flags", "%s", flag_names(fields->flags));
    if (op->side == TX) return;
    if (format >= FI_CQ_FORMAT_MSG) result(topic, "len", "%zu", fields->len);
    if (format >= FI_CQ_FORMAT_DATA) {
        if (fields->buf) result(topic, "buf", "offset %td", (char *)fields->buf - (char *)op->iov->iov_base);
        else result(topic, "buf", "NULL");
        result(topic, "data", "%lx", fields->flags & FI_REMOTE_CQ_DATA ? fields->data : 0);
    }
    if (format == FI_CQ_FORMAT_TAGGED && fields->flags & FI_TAGGED) result(topic, "tag", "%lx", fields->tag);
    if (fields->err) result(topic, "olen", "%zu", fields->olen);
    else result(topic, "source", "%ld", entry->source);
}

static int by_place(const void *a, const void *b) {
    const char *first = ((const struct entry *)a)->fields.buf, *second = ((const struct entry *)b)->fields.buf;
    return (first > second) - (first < second);
}

/* Its messages may end in any order, and its release may be a flag on the last or an entry of its own. */
static void trace_multi_receive(struct op *op) {
    struct entry *last = &op->entries[op->entry_count - 1];
    result(op->topic, "released last", "%d", !!(last->fields.flags & FI_MULTI_RECV));
    if (last->fields.err) trace_entry(op, op->topic, last), op->entry_count--;
    else if (last->fields.flags == FI_MULTI_RECV) op->entry_count--;
    else last->fields.flags &= ~FI_MULTI_RECV;
    qsort(op->entries, op->entry_count, sizeof *last, by_place);
}

void end_round(struct node *hub) {
    for (size_t i = 0; i < op_count; i++) await(&ops[i]);
    /* Whatever has no entry, or one that is not due, has ended once a message has gone each way and come back. */
    for (struct node *node = nodes; node < nodes + node_count; node++)
        if (node != hub || !connected) flush(node, hub), flush(hub, node), flush(node, hub);
    for (struct op *op = ops; op < ops + op_count; op++) {
        step("node %td: %s", op->node - nodes, op->call);
        if (op->multi) trace_multi_receive(op);
        result(op->topic, "entries", "%zu", op->entry_count);
        for (size_t i = 0; i < op->entry_count && i < op->entries_due; i++)
            trace_entry(op, op->multi ? "message in a multi-receive" : op->topic, &op->entries[i]);
        result(op->topic, "buffer", "%lx", checksum(op->memory, op->span));
        free(op->memory);
    }
    op_count = 0, remote_entries = NULL;
    trace_counters();
}
