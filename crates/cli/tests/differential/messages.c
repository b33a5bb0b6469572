/* Rounds of messages to one receiver. A model of matching tells what to wait for, and never what to print. */
#include "differential.h"

enum { ACTIONS_MAX = 20 };

/* A message, or with `ignore` and perhaps no sender a receive's choice of them. */
struct envelope {
    struct node *sender;
    uint64_t tag, ignore;
    size_t length;
    /* The receive, or the peek that claimed the message. */
    struct op *op;
};

struct list { struct envelope items[ACTIONS_MAX]; size_t count; };

static struct list waiting, posted, claimed;
static struct node *receiver;
static bool tagged;
/* The only sender whose messages may still be on their way. */
static struct node *unflushed;

static struct envelope take(struct list *list, size_t index) {
    struct envelope taken = list->items[index];
    memmove(&list->items[index], &list->items[index + 1], (--list->count - index) * sizeof taken);
    return taken;
}

static bool matches(struct envelope choice, struct envelope message) {
    return (!choice.sender || choice.sender == message.sender) && !((choice.tag ^ message.tag) & ~choice.ignore);
}

static size_t first_waiting(struct envelope choice) {
    size_t index = 0;
    while (index < waiting.count && !matches(choice, waiting.items[index])) index++;
    return index;
}

/* Libraries may choose differently among several senders' waiting messages. */
static bool is_ambiguous(struct envelope choice) {
    for (size_t first = first_waiting(choice), i = first; i < waiting.count; i++)
        if (matches(choice, waiting.items[i]) && waiting.items[i].sender != waiting.items[first].sender) return true;
    return false;
}

static void let_messages_arrive(void) {
    if (tagged && unflushed) flush(unflushed, receiver);
    unflushed = NULL;
}

static uint64_t draw_tag(void) {
    uint64_t low = draw(4);
    return tagged ? low | ONE_OF(0, 0, 0, 1ull << 32, 1ull << 63) : 0;
}

static struct envelope draw_choice(void) {
    struct envelope choice = {.tag = draw_tag()};
    if (tagged) choice.ignore = ONE_OF(0, 0, 1, 3, 0xffffffff, ~(1ull << 62));
    if (tagged && caps & FI_DIRECTED_RECV && chance(40)) choice.sender = draw_peer(receiver);
    return choice;
}

static fi_addr_t source_of(struct envelope choice) { return choice.sender ? address_of(choice.sender, receiver) : FI_ADDR_UNSPEC; }

static void expect_message(struct op *receive, size_t length) {
    if (length > receive->length) receive->topic = "truncated receive", receive->entries_due = 1;
    else receive->bytes_due = length;
}

static void send_bytes(struct node *sender, uint64_t tag, size_t length) {
    enum form { SEND, SENDV, SENDMSG, SENDDATA, INJECT, INJECTDATA } form = draw(length <= INJECT_MAX ? 6 : 4);
    struct op *op = new_op(sender, TX, form < INJECT ? "send" : "inject", length, form == SENDV || form == SENDMSG ? 1 + draw(IOV_MAX_COUNT) : 1);
    uint64_t flags = form == SENDMSG ? draw_transmit_flags(length) : default_flags[TX], data = draw(UINT64_MAX);
    struct fid_ep *ep = sender->ep;
    fi_addr_t to = address_of(receiver, sender);
    void *bytes = length || chance(50) ? op->iov->iov_base : NULL;
    fill_op(op);
    if (!bytes && (form == SENDV || form == SENDMSG)) op->segments = 0;
    sprintf(op->call, "send of form %d, %zu bytes in %zu, tag %lx, %s", form, length, op->segments, tag, flag_names(flags));
    if (tagged) switch (form) {
        case SEND: POST(fi_tsend(ep, bytes, length, NULL, to, tag, op)); break;
        case SENDV: POST(fi_tsendv(ep, op->iov, NULL, op->segments, to, tag, op)); break;
        case SENDMSG: POST(fi_tsendmsg(ep, &(struct fi_msg_tagged){op->iov, NULL, op->segments, to, tag, 0, op, data}, flags)); break;
        case SENDDATA: POST(fi_tsenddata(ep, bytes, length, NULL, data, to, tag, op)); break;
        case INJECT: POST(fi_tinject(ep, bytes, length, to, tag)); break;
        case INJECTDATA: POST(fi_tinjectdata(ep, bytes, length, data, to, tag)); break;
    } else switch (form) {
        case SEND: POST(fi_send(ep, bytes, length, NULL, to, op)); break;
        case SENDV: POST(fi_sendv(ep, op->iov, NULL, op->segments, to, op)); break;
        case SENDMSG: POST(fi_sendmsg(ep, &(struct fi_msg){op->iov, NULL, op->segments, to, op, data}, flags)); break;
        case SENDDATA: POST(fi_senddata(ep, bytes, length, NULL, data, to, op)); break;
        case INJECT: POST(fi_inject(ep, bytes, length, to)); break;
        case INJECTDATA: POST(fi_injectdata(ep, bytes, length, data, to)); break;
    }
    if (form >= INJECT || flags & FI_INJECT) fill_op(op);
    op->entries_due = form < INJECT && is_reported(op, flags);
    if (form == SENDMSG && !op->entries_due && default_flags[TX] & FI_COMPLETION) op->topic = "transmit that declines a default completion";
}

static void send_message(struct node *sender) {
    struct envelope message = {sender, .tag = draw_tag()};
    message.length = draw_size(SIZE_MAX);
    /* Nothing but its tag could then tell it from another sender's. */
    if (tagged && !(caps & FI_DIRECTED_RECV)) message.tag |= (uint64_t)(sender - nodes) << 8;
    if (unflushed != sender) let_messages_arrive();
    send_bytes(unflushed = sender, message.tag, message.length);
    for (size_t i = 0; i < posted.count; i++)
        if (matches(posted.items[i], message)) return expect_message(take(&posted, i).op, message.length);
    waiting.items[waiting.count++] = message;
}

/* Room for a message of this length, and now and then too little. Stock drops the link if there is none at all. */
static size_t draw_room(size_t length) {
    if (length > 1 && chance(15)) return ONE_OF(1, length / 2, length - 1);
    return length + ONE_OF(0, 0, 1, 100);
}

static void receive_message(struct envelope choice) {
    enum form { RECV, RECVV, RECVMSG } form = draw(3);
    size_t index = first_waiting(choice);
    size_t length = index < waiting.count ? draw_room(waiting.items[index].length) : chance(70) ? KIB * KIB + 1 : 1 + draw_size(SIZE_MAX);
    struct op *op = choice.op = new_op(receiver, RX, "receive", length, form == RECV ? 1 : 1 + draw(IOV_MAX_COUNT));
    uint64_t flags = form == RECVMSG ? ONE_OF(0, FI_COMPLETION) : default_flags[RX], tag = choice.tag, ignore = choice.ignore;
    struct fid_ep *ep = receiver->receives;
    fi_addr_t from = source_of(choice);
    sprintf(op->call, "receive of form %d, %zu bytes in %zu, from %ld, tag %lx ignoring %lx, %s", form, length, op->segments,
            from, tag, ignore, flag_names(flags));
    if (tagged) switch (form) {
        case RECV: POST(fi_trecv(ep, op->iov->iov_base, length, NULL, from, tag, ignore, op)); break;
        case RECVV: POST(fi_trecvv(ep, op->iov, NULL, op->segments, from, tag, ignore, op)); break;
        case RECVMSG: POST(fi_trecvmsg(ep, &(struct fi_msg_tagged){op->iov, NULL, op->segments, from, tag, ignore, op, 0}, flags)); break;
    } else switch (form) {
        case RECV: POST(fi_recv(ep, op->iov->iov_base, length, NULL, from, op)); break;
        case RECVV: POST(fi_recvv(ep, op->iov, NULL, op->segments, from, op)); break;
        case RECVMSG: POST(fi_recvmsg(ep, &(struct fi_msg){op->iov, NULL, op->segments, from, op, 0}, flags)); break;
    }
    op->entries_due = is_reported(op, flags);
    if (!op->entries_due && default_flags[RX] & FI_COMPLETION) op->topic = "receive that declines a default completion";
    if (index < waiting.count) expect_message(op, take(&waiting, index).length);
    else posted.items[posted.count++] = choice;
}

static void cancel_receive(size_t index) {
    let_messages_arrive();
    struct op *op = take(&posted, index).op;
    op->topic = "cancelled receive", op->entries_due = 1, round_cancels = true;
    MUST(fi_cancel(&receiver->receives->fid, op));
    await(op);
}

static void peek(struct envelope choice) {
    uint64_t action = ONE_OF(0, FI_CLAIM, FI_CLAIM, FI_DISCARD);
    size_t index = first_waiting(choice);
    const char *topic = index == waiting.count ? "fruitless peek" : action == FI_DISCARD ? "discard" : "peek";
    struct op *op = new_op(receiver, RX, topic, 0, 1);
    struct fi_msg_tagged message = {NULL, NULL, 0, source_of(choice), choice.tag, choice.ignore, op, 0};
    sprintf(op->call, "peek from %ld, tag %lx ignoring %lx, action %lx", message.addr, choice.tag, choice.ignore, action);
    let_messages_arrive();
    POST(fi_trecvmsg(receiver->ep, &message, FI_PEEK | FI_COMPLETION | action));
    op->entries_due = 1, await(op);
    if (index == waiting.count || !action) return;
    struct envelope found = take(&waiting, index);
    found.op = op, round_discards |= action == FI_DISCARD;
    if (action == FI_CLAIM) claimed.items[claimed.count++] = found;
}

/* The claim's context is the peek's, so the peek moves to another place in the round. */
static void settle_claim(size_t index) {
    struct envelope found = take(&claimed, index);
    bool discard = chance(30);
    size_t length = discard ? 0 : draw_room(found.length);
    struct op *op = found.op, *other = new_op(receiver, RX, discard ? "discard" : "receive", length, 1 + draw(IOV_MAX_COUNT)), fresh = *other;
    *other = *op, *op = fresh;
    struct fi_msg_tagged message = {op->iov, NULL, discard ? 0 : op->segments, FI_ADDR_UNSPEC, found.tag, 0, op, 0};
    sprintf(op->call, "claim of %zu bytes into %zu, tag %lx", found.length, length, found.tag);
    POST(fi_trecvmsg(receiver->ep, &message, FI_CLAIM | FI_COMPLETION | (discard ? FI_DISCARD : 0)));
    op->entries_due = 1;
    if (discard) round_discards = true;
    else expect_message(op, found.length);
}

void message_round(bool with_tags) {
    tagged = with_tags, receiver = &nodes[draw(node_count)];
    /* On stock an untagged message that waits holds up all behind it, so only tagged ones can be put in order. */
    struct node *sender = draw_peer(receiver);
    for (size_t actions = 1 + draw(ACTIONS_MAX); actions; actions--) {
        struct envelope choice = draw_choice();
        uint64_t action = draw(10);
        if (tagged && chance(20)) sender = draw_peer(receiver);
        if (action < 4) send_message(sender);
        else if (action < 7 && !is_ambiguous(choice)) receive_message(choice);
        else if (action == 7 && posted.count) cancel_receive(draw(posted.count));
        else if (action == 8 && claimed.count) settle_claim(draw(claimed.count));
        else if (tagged && !is_ambiguous(choice)) peek(choice);
        for (uint64_t polls = ONE_OF(0, 0, 1, 5); polls; polls--) pump();
    }
    while (claimed.count) settle_claim(0);
    while (waiting.count) {
        struct envelope choice = {caps & FI_DIRECTED_RECV ? waiting.items->sender : NULL, .tag = waiting.items->tag};
        receive_message(choice);
    }
    while (posted.count) cancel_receive(0);
    end_round(receiver), unflushed = NULL;
}

void multi_receive_round(void) {
    tagged = false, receiver = &nodes[draw(node_count)];
    /* Stock forgets FI_COMPLETION after a buffer's first message. */
    if (receiver->format < FI_CQ_FORMAT_DATA || receiver->selective[RX]) return;
    struct node *sender = draw_peer(receiver);
    size_t least = 1 + draw_size(128 * KIB);
    MUST(fi_setopt(&receiver->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    for (size_t buffers = 1 + draw(3); buffers; buffers--) {
        struct op *op = new_op(receiver, RX, "multi-receive", least + draw(4 * least), 1);
        struct fi_msg message = {op->iov, NULL, 1, FI_ADDR_UNSPEC, op, 0};
        size_t left = op->length, most = 1 + draw(ENTRIES_MAX - 1);
        bool early = chance(50);
        sprintf(op->call, "multi-receive of %zu bytes, down to %zu", op->length, least);
        if (early) POST(fi_recvmsg(receiver->ep, &message, FI_MULTI_RECV));
        for (; left >= least && op->entries_due < most; op->entries_due++) {
            size_t length = chance(30) ? least : 1 + draw_size(least - 1);
            send_bytes(sender, 0, length), left -= length;
            if (chance(50)) pump();
        }
        if (!early) POST(fi_recvmsg(receiver->ep, &message, FI_MULTI_RECV));
        if (left >= least) {
            await(op), op->topic = "cancelled multi-receive", round_cancels = true;
            MUST(fi_cancel(&receiver->receives->fid, op));
        }
        op->multi = true;
    }
    end_round(receiver);
}

/* A peer leaves the address vector and comes back, and messages pass both ways as before. */
void reinsertion_round(void) {
    struct node *node = &nodes[draw(node_count)], *peer = draw_peer(node);
    fi_addr_t *address = &node->addresses[peer - nodes];
    if (peer == node) return;
    step("node %td removes and inserts node %td", node - nodes, peer - nodes);
    result_code("fi_av_remove", "code", fi_av_remove(node->av, address, 1, 0));
    result_code("fi_av_insert", "code", fi_av_insert(node->av, &peer->name, 1, address, 0, NULL));
    result("insertion after a removal", "index", "%ld", *address);
    end_round(node);
}
