/* Cancelling a receive that has matched: it is too late, and the receive goes on to its own ending. */
#include "harness.h"

enum { TAG = 3, MARK = 4, REPLY = 128 * KIB };

/* Posts a long message and a short one with one tag, and then a mark that shows that they have been seen. */
static void send_two(struct node *me, struct peer *parent) {
    struct op ops[2] = {0};
    greet(me, parent), hear(me, parent);
    MUST(fi_tsend(me->ep, patterned(LENT, 1), LENT, NULL, parent->addr, TAG, &ops[0]));
    MUST(fi_tsend(me->ep, patterned(8, 2), 8, NULL, parent->addr, TAG, &ops[1]));
    MUST(fi_tinject(me->ep, NULL, 0, parent->addr, MARK));
    tell(parent), hear(NULL, parent);
    CHECK(!await(me, &ops[0]) && !await(me, &ops[1]));
}

/* Leaves `op` matched with the long message of a sender that makes no progress. */
static char *match(struct node *me, struct peer *peer, fi_addr_t from, struct op *op) {
    char *in = pages(LENT);
    greet(me, peer);
    MUST(fi_trecv(me->ep, in, LENT, NULL, from, TAG, 0, op));
    tell(peer), hear(NULL, peer);
    receive_now(me, peer->addr, NULL, 0, MARK);
    return in;
}

SCENARIO(a_matched_receive_finishes_and_keeps_its_place) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, send_two, (struct setup){0});
    struct op first = {0};
    char second[8], *in = match(me, &peer, FI_ADDR_UNSPEC, &first);
    MUST(fi_cancel(&me->ep->fid, &first));
    CHECK(receive_now(me, FI_ADDR_UNSPEC, second, sizeof second, TAG) == 8 && has_pattern(second, 8, 2));
    EXPECT(first.endings, 0);
    tell(&peer);
    CHECK(!await(me, &first) && has_pattern(in, LENT, 1));
    finish(me, &peer), close_node(me);
}

SCENARIO(a_matched_receive_ends_when_its_sender_is_lost_or_removed) {
    progress_only_in_calls();
    for (int how = 0; how < 3; how++) {
        struct node *me = open_node((struct setup){0});
        struct peer peer = start(me, send_two, (struct setup){0});
        struct op op = {0};
        bool cancelled = how < 2, killed = how == 0;
        char *in = match(me, &peer, cancelled ? FI_ADDR_UNSPEC : peer.addr, &op);
        if (cancelled) MUST(fi_cancel(&me->ep->fid, &op));
        pump_ms(me, 10);
        EXPECT(op.endings, 0);
        if (killed) kill_peer(&peer);
        else MUST(fi_av_remove(me->av, &peer.addr, 1, 0));
        EXPECT(await(me, &op), cancelled ? FI_ECANCELED : FI_ECONNABORTED);
        EXPECT(op.entry.prov_errno, OUTCOME_UNKNOWN);
        MUST(mprotect(in, LENT, PROT_NONE));
        if (!killed) {
            /* The message is still there for another receive. */
            tell(&peer);
            in = pages(LENT);
            CHECK(receive_now(me, FI_ADDR_UNSPEC, in, LENT, TAG) == LENT && has_pattern(in, LENT, 1));
            finish(me, &peer);
        }
        close_node(me);
    }
}

/* Mercury removes a client's address whenever it has no call of that client's in hand. */
SCENARIO(removing_an_address_spares_a_receive_from_anybody) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, send_two, (struct setup){0});
    struct op op = {0};
    char *in = match(me, &peer, FI_ADDR_UNSPEC, &op);
    MUST(fi_av_remove(me->av, &peer.addr, 1, 0));
    tell(&peer);
    CHECK(!await(me, &op) && has_pattern(in, LENT, 1));
    finish(me, &peer), close_node(me);
}

static void reply_and_stop_calling(struct node *me, struct peer *parent) {
    struct op op = {0};
    receive_now(me, parent->addr, NULL, 0, MARK);
    hear(me, parent);
    MUST(fi_tsend(me->ep, patterned(REPLY, 5), REPLY, NULL, parent->addr, TAG, &op));
    tell(parent), hear(NULL, parent);
}

SCENARIO(a_reply_needs_no_second_call_of_its_sender) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, reply_and_stop_calling, (struct setup){0});
    struct op op = {0};
    char *in = pages(REPLY);
    MUST(fi_trecv(me->ep, in, REPLY, NULL, peer.addr, TAG, 0, &op));
    send_now(me, peer.addr, NULL, 0, MARK);
    tell(&peer), hear(NULL, &peer);
    CHECK(!await(me, &op) && has_pattern(in, REPLY, 5));
    tell(&peer), finish(me, &peer), close_node(me);
}
