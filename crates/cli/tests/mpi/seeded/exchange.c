/* A round in which the ranks send a planned list of messages, and each receives its own in any way it likes.
 *
 * It cannot deadlock, for two reasons. A receive is posted only if more messages fit it than the earlier
 * receives could take. And a round blocks either in receives, once the rank has started all its sends, or in
 * sends, once it has posted all its receives.
 *
 * MPI's rules on order leave a receive one choice, its source. Taken in the order of posting, each must then hold
 * the first message from that source that fits it and that no earlier receive took. */
#include "seeded.h"
#include <stdio.h>

enum { MESSAGES_MAX = 120, CANCELS_MAX = 40, ROUND_BYTES = 6 * MIB, ANY = -1, UNUSED_TAG = 99 };

struct selector {
    int communicator, from, tag;
};

static struct message {
    struct selector envelope;
    int to, length, key;
    bool synchronous, taken;
} messages[MESSAGES_MAX];

static struct receive {
    struct selector selector;
    enum { CLAIMED, PENDING, RECEIVED, CANCELLED } state;
    bool probed;
    struct buffer buffer;
    MPI_Message claim;
    MPI_Request request;
    MPI_Status status, probe_status;
} receives[MESSAGES_MAX + CANCELS_MAX];

static struct round {
    enum { RACING, SENDS_FIRST, RECEIVES_FIRST } start;
    bool blocks_in_sends, matched_probes;
    int message_count, depth;
    /* In percent. */
    int any_source, any_tag, probes, cancels, computing;
    /* This rank's progress. Receives before `checked` have ended, and their messages are marked as taken. */
    int next_send, receive_count, checked, unposted, cancel_count;
} now;

/* By message. */
static MPI_Request send_requests[MESSAGES_MAX];
static struct buffer send_buffers[MESSAGES_MAX];

static int draw_share(void) { return (int[]){0, 0, 20, 50, 100}[below(&plan, 5)]; }

static void draw_round(void) {
    int lengths[6], length_count = 2 + below(&plan, COUNT(lengths) - 1), longest = 1;
    int limit = (int[]){5 * KIB, 65 * KIB, 257 * KIB, 257 * KIB, LENGTH_MAX}[below(&plan, 5)];
    for (int i = 0; i < length_count; i++)
        if ((lengths[i] = draw_length(limit)) > longest) longest = lengths[i];
    now = (struct round){.message_count = 1 + below(&plan, MESSAGES_MAX)};
    /* A wildcard's buffer has to hold the longest. */
    if (now.message_count > 2 + ROUND_BYTES / longest) now.message_count = 2 + ROUND_BYTES / longest;
    now.start = chance(&plan, 50) ? RACING : chance(&plan, 50) ? SENDS_FIRST : RECEIVES_FIRST;
    now.blocks_in_sends = now.start != SENDS_FIRST && chance(&plan, 30);
    now.depth = chance(&plan, 30) ? MESSAGES_MAX : 1 + below(&plan, 8);
    now.any_source = draw_share() * enabled[WILDCARDS];
    if (now.any_source && !enabled[ANY_SOURCE_BESIDE_DIRECTED]) now.any_source = 100;
    now.any_tag = draw_share() * enabled[WILDCARDS];
    now.probes = draw_share() / 2 * enabled[PROBES];
    now.cancels = draw_share() / 2 * enabled[CANCELS];
    now.computing = draw_share() / 20;

    int tags = 1 + below(&plan, 4), used = 1 + below(&plan, communicator_count), synchronous = draw_share() / 2;
    now.matched_probes = enabled[MATCHED_PROBES] && (!synchronous || enabled[MATCHED_PROBES_OF_SYNCHRONOUS_SENDS]);
    int favourite = chance(&plan, 50) ? below(&plan, ranks) : ANY;
    for (int i = 0; i < now.message_count; i++) {
        struct message *message = &messages[i];
        *message = (struct message){.envelope.communicator = below(&plan, used)};
        const struct communicator *among = &communicators[message->envelope.communicator];
        message->to = among->members[below(&plan, among->size)];
        if (favourite != ANY && among->place[favourite] >= 0) message->to = favourite;
        do message->envelope.from = among->members[below(&plan, among->size)];
        while (message->envelope.from == message->to && chance(&plan, 85));
        message->envelope.tag = (int[]){0, 1, 7, 32767}[below(&plan, tags)];
        message->length = lengths[below(&plan, length_count)];
        message->key = below(&plan, INT32_MAX);
        message->synchronous = chance(&plan, synchronous) && enabled[SYNCHRONOUS_SENDS];
        now.unposted += message->to == rank;
        send_requests[i] = MPI_REQUEST_NULL;
    }
}

/* Sending */

static bool has_sends(void) {
    while (now.next_send < now.message_count && messages[now.next_send].envelope.from != rank) now.next_send++;
    return now.next_send < now.message_count;
}

static void send_next(bool blocking) {
    int i = now.next_send++;
    const struct message *message = &messages[i];
    const struct communicator *among = &communicators[message->envelope.communicator];
    int to = among->place[message->to], tag = message->envelope.tag;
    void *bytes = (send_buffers[i] = filled(message->length, message->key)).bytes;
    count_payload(message->to, message->length);
    if (blocking) {
        (message->synchronous ? MPI_Ssend : MPI_Send)(bytes, message->length, MPI_BYTE, to, tag, among->handle);
        release(&send_buffers[i]);
    } else {
        (message->synchronous ? MPI_Issend : MPI_Isend)(bytes, message->length, MPI_BYTE, to, tag, among->handle,
                                                        &send_requests[i]);
    }
}

/* Returns false if no send was under way. */
static bool reap_sends(bool blocking) {
    int count, ended[MESSAGES_MAX];
    (blocking ? MPI_Waitsome : MPI_Testsome)(now.message_count, send_requests, &count, ended, MPI_STATUSES_IGNORE);
    for (int i = 0; count != MPI_UNDEFINED && i < count; i++) release(&send_buffers[ended[i]]);
    return count != MPI_UNDEFINED;
}

/* The model of matching */

static bool overlap(struct selector one, struct selector other) {
    return one.communicator == other.communicator && (one.from == other.from || one.from == ANY || other.from == ANY)
        && (one.tag == other.tag || one.tag == ANY || other.tag == ANY);
}

static bool fits(const struct message *message, struct selector selector) {
    return message->to == rank && !message->taken && overlap(message->envelope, selector);
}

static bool is_sure_to_match(struct selector selector) {
    int spare = 0;
    for (int i = 0; i < now.message_count; i++) spare += fits(&messages[i], selector);
    for (int i = now.checked; i < now.receive_count; i++)
        spare -= receives[i].state != CANCELLED && overlap(receives[i].selector, selector);
    return spare > 0;
}

/* While a receive is still to be posted, the widest selector that the round uses is sure to match somewhere. */
static struct selector draw_selector(void) {
    for (int tries = 0;; tries++) {
        const struct message *message = &messages[below(&own, now.message_count)];
        if (!fits(message, message->envelope)) continue;
        struct selector selector = message->envelope;
        bool widen = enabled[WILDCARDS] && tries > 4 * now.message_count;
        if (chance(&own, now.any_source) || (widen && now.any_source && chance(&own, 50))) selector.from = ANY;
        if (chance(&own, now.any_tag) || (widen && chance(&own, 50))) selector.tag = ANY;
        if (is_sure_to_match(selector)) return selector;
    }
}

static void check_receive(struct receive *receive) {
    const struct communicator *among = &communicators[receive->selector.communicator];
    struct selector selector = receive->selector;
    const MPI_Status *status = &receive->status, *probed = &receive->probe_status;
    char what[160];
    snprintf(what, sizeof what, "%sreceive %d (communicator %d, source %d, tag %d)", receive->probed ? "probed " : "",
             (int)(receive - receives), selector.communicator, selector.from, selector.tag);
    REQUIRE(status->MPI_SOURCE >= 0 && status->MPI_SOURCE < among->size, "%s has source %d", what, status->MPI_SOURCE);
    selector.from = among->members[status->MPI_SOURCE];
    REQUIRE(overlap(selector, receive->selector), "%s took a message from rank %d", what, selector.from);
    struct message *due = messages;
    while (due < messages + now.message_count && !fits(due, selector)) due++;
    REQUIRE(due < messages + now.message_count, "%s took a message that rank %d did not send", what, selector.from);
    REQUIRE(status->MPI_TAG == due->envelope.tag && length_of(status) == due->length,
            "%s is out of order: it took %d bytes with tag %d from rank %d, where %d with tag %d were next", what,
            length_of(status), status->MPI_TAG, selector.from, due->length, due->envelope.tag);
    if (receive->probed)
        REQUIRE(probed->MPI_SOURCE == status->MPI_SOURCE && probed->MPI_TAG == status->MPI_TAG
                    && length_of(probed) == due->length,
                "%s took another message than its probe found", what);
    check_buffer(&receive->buffer, contents(due->key), due->length, what);
    due->taken = true;
    release(&receive->buffer);
}

static void check_ended(void) {
    for (; now.checked < now.receive_count && receives[now.checked].state >= RECEIVED; now.checked++)
        if (receives[now.checked].state == RECEIVED) check_receive(&receives[now.checked]);
}

/* Receiving */

static int source_of(struct selector selector) {
    return selector.from == ANY ? MPI_ANY_SOURCE : communicators[selector.communicator].place[selector.from];
}

static int tag_of(struct selector selector) { return selector.tag == ANY ? MPI_ANY_TAG : selector.tag; }

static struct receive *add_receive(struct selector selector, int length) {
    struct receive *receive = &receives[now.receive_count++];
    int slack = chance(&own, 50) ? 0 : below(&own, chance(&own, 80) ? 100 : 70 * KIB);
    *receive = (struct receive){.selector = selector, .state = PENDING, .buffer = blank(length + slack)};
    now.unposted--;
    return receive;
}

static void receive_claimed(struct receive *receive) {
    if (receive->state != CLAIMED) return;
    MPI_Imrecv(receive->buffer.bytes, receive->buffer.length, MPI_BYTE, &receive->claim, &receive->request);
    receive->state = PENDING;
}

/* Starts whatever another rank could be waiting for while this one blocks. */
static void prepare_to_block(void) {
    while (!now.blocks_in_sends && has_sends()) send_next(false);
    for (int i = now.checked; i < now.receive_count; i++) receive_claimed(&receives[i]);
}

static bool may_block_in_receive(void) { return !now.blocks_in_sends || (!now.unposted && !has_sends()); }

static void post_receive(bool blocking) {
    struct selector selector = draw_selector();
    MPI_Comm handle = communicators[selector.communicator].handle;
    int longest = 0;
    for (int i = 0; i < now.message_count; i++)
        if (fits(&messages[i], selector) && messages[i].length > longest) longest = messages[i].length;
    struct receive *receive = add_receive(selector, longest);
    struct buffer *buffer = &receive->buffer;
    if (blocking) {
        prepare_to_block();
        MPI_Recv(buffer->bytes, buffer->length, MPI_BYTE, source_of(selector), tag_of(selector), handle, &receive->status);
        receive->state = RECEIVED;
    } else {
        MPI_Irecv(buffer->bytes, buffer->length, MPI_BYTE, source_of(selector), tag_of(selector), handle, &receive->request);
    }
}

static void probe(bool blocking) {
    struct selector selector = draw_selector();
    MPI_Comm handle = communicators[selector.communicator].handle;
    int source = source_of(selector), tag = tag_of(selector), found;
    bool matched = chance(&own, 50) && now.matched_probes;
    MPI_Message claim = MPI_MESSAGE_NULL;
    MPI_Status status;
    MPI_Iprobe(source, UNUSED_TAG, handle, &found, &status);
    REQUIRE(!found, "a probe found a tag that nobody sends");
    if (blocking) prepare_to_block();
    if (blocking && matched) MPI_Mprobe(source, tag, handle, &claim, &status);
    else if (blocking) MPI_Probe(source, tag, handle, &status);
    else if (matched) MPI_Improbe(source, tag, handle, &found, &claim, &status);
    else MPI_Iprobe(source, tag, handle, &found, &status);
    if (!blocking && !found) return;

    struct receive *receive = add_receive(selector, length_of(&status));
    receive->probed = true, receive->probe_status = status, receive->claim = claim;
    struct buffer *buffer = &receive->buffer;
    if (matched) receive->state = CLAIMED;
    else MPI_Irecv(buffer->bytes, buffer->length, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, handle, &receive->request);
}

static void finish(struct receive *receive, bool blocking) {
    int done = true;
    receive_claimed(receive);
    if (receive->state != PENDING) return;
    if (blocking) prepare_to_block(), MPI_Wait(&receive->request, &receive->status);
    else MPI_Test(&receive->request, &done, &receive->status);
    if (done) receive->state = RECEIVED;
}

/* After a few tests, so that it comes before, during or after the message's arrival. */
static void cancel(struct receive *receive) {
    if (receive->probed || now.cancel_count == CANCELS_MAX) return;
    if (receive->selector.from == ANY && !enabled[WILDCARD_CANCELS]) return;
    for (int tests = below(&own, 4); tests; tests--) finish(receive, false);
    if (receive->state != PENDING) return;
    int cancelled;
    MPI_Cancel(&receive->request), MPI_Wait(&receive->request, &receive->status);
    MPI_Test_cancelled(&receive->status, &cancelled);
    receive->state = cancelled ? CANCELLED : RECEIVED;
    now.unposted += cancelled, now.cancel_count++;
    if (cancelled) check_buffer(&receive->buffer, NULL, 0, "a cancelled receive");
}

static void step(void) {
    int open = now.receive_count - now.checked, action = below(&own, 10);
    struct receive *any_open = open ? &receives[now.checked + below(&own, open)] : NULL;
    if (action < 3) {
        bool blocking = now.blocks_in_sends && chance(&own, 80);
        if (!has_sends() || (blocking && now.unposted)) return;
        if (blocking) prepare_to_block();
        send_next(blocking);
    } else if (action < 8 && now.unposted && (open < now.depth || now.blocks_in_sends)) {
        bool blocking = may_block_in_receive() && chance(&own, 15), probing = chance(&own, now.probes);
        (probing ? probe : post_receive)(blocking);
        if (!probing && chance(&own, now.cancels)) cancel(&receives[now.receive_count - 1]);
    } else if (action < 8) {
        if (open) finish(chance(&own, 70) ? &receives[now.checked] : any_open, may_block_in_receive() && chance(&own, 50));
    } else if (action < 9) {
        if (open && chance(&own, now.cancels)) cancel(any_open);
        else if (open) finish(any_open, false);
    } else {
        reap_sends(false);
        maybe_compute(now.computing);
    }
    check_ended();
}

void exchange(void) {
    draw_round();
    if (now.start == SENDS_FIRST) {
        while (has_sends()) send_next(false);
        reap_sends(false);
        for (int i = 0; i < now.message_count; i++)
            REQUIRE(messages[i].envelope.from != rank || !messages[i].synchronous || send_buffers[i].bytes,
                    "a synchronous send of %d bytes ended before its receive was posted", messages[i].length);
    }
    while (now.start == RECEIVES_FIRST && now.unposted) post_receive(false);
    if (now.start != RACING) MPI_Barrier(MPI_COMM_WORLD);

    while (has_sends() || now.unposted || now.checked < now.receive_count) step();
    while (reap_sends(true)) continue;
    for (struct receive *receive = receives; receive < receives + now.receive_count; receive++) {
        if (receive->state != CANCELLED) continue;
        check_buffer(&receive->buffer, NULL, 0, "a receive that was cancelled earlier");
        release(&receive->buffer);
    }
}
