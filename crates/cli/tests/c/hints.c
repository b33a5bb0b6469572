/* Hints that stock's tcp or sockets meets, and what they oblige us to. */
#include "harness.h"
#include <netdb.h>

enum { INJECT_MAX = 16 * KIB, TAG = 1, FLOOD = 600 };

static struct fi_info *offer_for(struct fi_info *hints, const char *service) {
    struct fi_info *offer = NULL;
    fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", service, FI_SOURCE, hints, &offer), fi_freeinfo(hints);
    return offer;
}

#define ASK(setup, field, value) ({ struct fi_info *hints_ = hints_for(setup); hints_->field = (value); offer_for(hints_, NULL); })
#define MET(field, value) ({ struct fi_info *offer_ = ASK((struct setup){0}, field, value); CHECK(offer_ && offer_->field >= (value)); })

SCENARIO(hints_that_stock_meets_are_met) {
    MET(tx_attr->rma_iov_limit, 8), MET(domain_attr->mr_iov_limit, 8), MET(tx_attr->inject_size, INJECT_MAX), MET(ep_attr->protocol_version, 2);
    MET(ep_attr->max_order_raw_size, SIZE_MAX), MET(ep_attr->max_order_war_size, SIZE_MAX), MET(ep_attr->max_order_waw_size, SIZE_MAX);
    MET(domain_attr->cq_cnt, SIZE_MAX), MET(domain_attr->ep_cnt, SIZE_MAX);
    /* The answer is the true limit. */
    struct fi_info *usual = offer_for(hints_for((struct setup){0}), NULL), *longest = ASK((struct setup){0}, ep_attr->max_msg_size, SIZE_MAX);
    CHECK(longest && longest->ep_attr->max_msg_size == usual->ep_attr->max_msg_size && usual->tx_attr->inject_size == 4 * KIB);
    CHECK(!ASK((struct setup){.type = FI_EP_DGRAM}, tx_attr->inject_size, 8 * KIB));

    struct fi_info *empty = offer_for(hints_for((struct setup){0}), ""), *named = offer_for(hints_for((struct setup){0}), "ssh");
    CHECK(empty && !port_of(empty->src_addr));
    EXPECT(named ? port_of(named->src_addr) : 0, getservbyname("ssh", "tcp") ? 22 : 0);
    CHECK(!offer_for(hints_for((struct setup){0}), "no-such-service") && !offer_for(hints_for((struct setup){0}), "70000"));
    named = offer_for(hints_for((struct setup){.provider = "shm"}), "ssh");
    CHECK(named && strstr(named->src_addr, ":ssh"));
}

SCENARIO(a_write_follows_a_long_read_if_that_size_is_asked_to_be_ordered) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lender, (struct setup){0});
    struct fid_ep *ep = endpoint_for(me, ASK((struct setup){0}, ep_attr->max_order_war_size, LENT));
    uint64_t key = borrow(me, &peer).key;
    struct op read = {0}, written = {0};
    char *in = pages(LENT);
    MUST(fi_read(ep, in, LENT, NULL, peer.addr, 0, key, &read)), MUST(fi_write(ep, pages(8), 8, NULL, peer.addr, LENT - 8, key, &written));
    CHECK(!await(me, &read) && !await(me, &written) && has_pattern(in, LENT, 1));
    MUST(fi_close(&ep->fid)), tell(&peer), finish(me, &peer), close_node(me);
}

static size_t length_of(int number) { return (size_t[]){INJECT_MAX, 4097, 8192, 8}[number % 4]; }

static void take_injects(struct node *me, struct peer *parent) {
    static char bytes[INJECT_MAX];
    struct window window;
    char *region = pages(FLOOD * INJECT_MAX);
    struct fid_mr *mr = expose(me, region, FLOOD * INJECT_MAX, FI_REMOTE_WRITE, &window);
    put(parent, &window, sizeof window);
    for (int i = 0; i < FLOOD; i++) {
        CHECK(receive_now(me, FI_ADDR_UNSPEC, bytes, sizeof bytes, TAG) == length_of(i) && has_pattern(bytes, length_of(i), i));
        CHECK(has_pattern(region + i * INJECT_MAX, length_of(i), i));
    }
    MUST(fi_close(&mr->fid)), hear(me, parent);
}

/* Most are queued behind a stopped peer, and the endpoint closes with those still to be sent. */
static void inject_long(struct setup ours, struct setup theirs) {
    struct node *me = open_node(ours);
    struct peer peer = start(me, take_injects, theirs);
    struct fid_ep *ep = endpoint_for(me, ASK(ours, tx_attr->inject_size, INJECT_MAX));
    uint64_t key = borrow(me, &peer).key;
    size_t most = 0;
    enum { OPT_INJECT_MSG_SIZE = 16 };
    CHECK(!fi_getopt(&ep->fid, FI_OPT_ENDPOINT, OPT_INJECT_MSG_SIZE, &most, &(size_t){sizeof most}) && most == INJECT_MAX);
    EXPECT(fi_tinject(ep, pages(most + 1), most + 1, peer.addr, TAG), -FI_EMSGSIZE);
    for (int i = 0; i < FLOOD; i++) {
        char *bytes = patterned(length_of(i), i);
        POST(me, fi_inject_write(ep, bytes, length_of(i), peer.addr, i * INJECT_MAX, key));
        POST(me, fi_tinject(ep, bytes, length_of(i), peer.addr, TAG));
        MUST(mprotect(bytes, length_of(i), PROT_NONE));
        if (i == 20) pump_ms(me, 100), stop_peer(&peer);
    }
    resume_peer(&peer), MUST(fi_close(&ep->fid));
    tell(&peer), finish(me, &peer), EXPECT(me->anonymous.endings, 0), close_node(me);
}

SCENARIO(injects_are_as_long_as_was_asked_for) { inject_long((struct setup){0}, (struct setup){0}); }

SCENARIO(long_injects_reach_a_stock_peer) {
    inject_long((struct setup){.provider = "tcp", .plain_names = true}, (struct setup){.provider = "tcp", .stock = true, .progress = FI_PROGRESS_MANUAL});
}

SCENARIO(a_datagram_endpoint_reads_and_writes) {
    struct setup setup = {.type = FI_EP_DGRAM};
    struct node *me = open_node(setup);
    struct peer peer = start(me, lender, setup);
    uint64_t key = borrow(me, &peer).key;
    size_t most = me->info->ep_attr->max_msg_size;
    struct op written = {0}, read = {0};
    char *in = pages(most);
    CHECK(me->info->caps & FI_RMA);
    MUST(fi_write(me->ep, patterned(most, 2), most, NULL, peer.addr, 0, key, &written)), MUST(fi_read(me->ep, in, most, NULL, peer.addr, 0, key, &read));
    CHECK(!await(me, &written) && !await(me, &read) && has_pattern(in, most, 2));
    tell(&peer), finish(me, &peer), close_node(me);
}
