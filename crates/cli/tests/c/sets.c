/* Poll sets, wait sets, and bindings that come late. */
#include "harness.h"
#include <poll.h>

static struct fid_cq *queue_in(struct node *me, struct fid_wait *set, void *context) {
    struct fid_cq *cq;
    struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = set ? FI_WAIT_SET : FI_WAIT_NONE, .wait_set = set};
    return MUST(fi_cq_open(me->domain, &attr, &cq, context)), cq;
}

static struct fid_cntr *counter_in(struct node *me, struct fid_wait *set, void *context) {
    struct fid_cntr *counter;
    struct fi_cntr_attr attr = {.wait_obj = set ? FI_WAIT_SET : FI_WAIT_NONE, .wait_set = set};
    return MUST(fi_cntr_open(me->domain, &attr, &counter, context)), counter;
}

/* Another endpoint of the node's, with a queue of its own. */
static struct node beside(struct node *me, struct fid_cq *cq) {
    struct node other = *me;
    other.cq = cq, other.ep = add_endpoint(&other, other.name);
    return other;
}

/* Injects a word at each name that it is given, after a pause in which the parent falls asleep. */
static void sends_where_told(struct node *me, struct peer *parent) {
    for (char name[FI_NAME_MAX]; get(me, parent, name, sizeof name), *name;) {
        fi_addr_t to = insert(me, name);
        pause_ms(50), POST(me, fi_tinject(me->ep, "word", 4, to, 1));
    }
}

static void dismiss(struct node *me, struct peer *peer) { put(peer, (char[FI_NAME_MAX]){0}, FI_NAME_MAX), finish(me, peer); }

SCENARIO(a_poll_set_names_what_has_news) {
    may_be_relayed("each link carries one word");
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, sends_where_told, COLD);
    struct node nodes[2];
    struct fid_poll *set;
    struct op ops[2] = {0};
    void *found[3];
    char words[2][4];
    MUST(fi_poll_open(me->domain, &(struct fi_poll_attr){0}, &set));
    struct fid_cntr *counter = counter_in(me, NULL, &set);
    for (int i = 0; i < 2; i++) {
        nodes[i] = beside(me, queue_in(me, NULL, &nodes[i]));
        MUST(fi_poll_add(set, &nodes[i].cq->fid, 0));
        MUST(fi_trecv(nodes[i].ep, words[i], 4, NULL, FI_ADDR_UNSPEC, 1, 0, &ops[i]));
    }
    MUST(fi_poll_add(set, &counter->fid, 0)), MUST(fi_ep_bind(nodes[1].ep, &counter->fid, FI_RECV));
    EXPECT(fi_poll(set, found, 3), 0);
    EXPECT(fi_poll_add(set, &me->av->fid, 0), -FI_EINVAL);

    /* The set alone makes the progress. */
    put(&peer, nodes[0].name, FI_NAME_MAX);
    UNTIL(NULL, fi_poll(set, found, 3) == 1);
    CHECK(found[0] == &nodes[0]);
    put(&peer, nodes[1].name, FI_NAME_MAX);
    UNTIL(NULL, fi_cntr_read(counter) == 1);
    /* With room for one, each has its turn. A queue stays while it has entries, and a counter is named once. */
    for (int i = 0; i < 3; i++) EXPECT(fi_poll(set, &found[i], 1), 1);
    CHECK(found[0] != found[1] && found[1] != found[2] && found[0] != found[2]);
    EXPECT(fi_poll(set, found, 3), 2);

    MUST(fi_poll_del(set, &nodes[0].cq->fid, 0));
    CHECK(fi_poll(set, found, 3) == 1 && found[0] == &nodes[1]);
    for (int i = 0; i < 2; i++) MUST(await(&nodes[i], &ops[i])), MUST(fi_close(&nodes[i].ep->fid)), MUST(fi_close(&nodes[i].cq->fid));
    MUST(fi_cntr_add(counter, 1));
    CHECK(fi_poll(set, found, 3) == 1 && found[0] == &set);
    MUST(fi_close(&set->fid)), MUST(fi_close(&counter->fid));
    dismiss(me, &peer), close_node(me);
}

SCENARIO(a_wait_set_sleeps_until_any_of_its_objects_has_news) {
    may_be_relayed("each link carries one word");
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, sends_where_told, COLD);
    for (size_t kind = 0; kind < 4; kind++) {
        enum fi_wait_obj object = (enum fi_wait_obj[]){FI_WAIT_UNSPEC, FI_WAIT_YIELD, FI_WAIT_FD, FI_WAIT_POLLFD}[kind];
        struct fid_wait *set;
        struct fid_eq *eq;
        struct pollfd descriptor = {.fd = -1, .events = POLLIN};
        MUST(fi_wait_open(me->fabric, &(struct fi_wait_attr){.wait_obj = object}, &set));
        if (object == FI_WAIT_FD) MUST(fi_control(&set->fid, FI_GETWAIT, &descriptor.fd));
        if (object == FI_WAIT_POLLFD) {
            struct fi_wait_pollfd list = {.fd = &descriptor};
            CHECK(fi_control(&set->fid, FI_GETWAIT, &list) == -FI_ETOOSMALL && list.nfds == 1);
            MUST(fi_control(&set->fid, FI_GETWAIT, &list));
        }
        struct node nodes[] = {beside(me, queue_in(me, set, NULL)), beside(me, queue_in(me, set, NULL))};
        struct fid_cntr *counter = counter_in(me, set, NULL);
        MUST(fi_eq_open(me->fabric, &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = FI_WAIT_SET, .wait_set = set}, &eq, NULL));
        EXPECT(fi_wait(set, 20), -FI_ETIMEDOUT);

        for (int i = 0; i < 2; i++) {
            struct op op = {0};
            char word[4];
            MUST(fi_trecv(nodes[i].ep, word, 4, NULL, FI_ADDR_UNSPEC, 1, 0, &op));
            put(&peer, nodes[i].name, FI_NAME_MAX);
            if (descriptor.fd < 0) MUST(fi_wait(set, patience * 1000)), EXPECT(pump(&nodes[i]), 1);
            for (; !op.endings; pump(&nodes[i]))
                if (!fi_trywait(me->fabric, &(struct fid *){&set->fid}, 1)) EXPECT(poll(&descriptor, 1, patience * 1000), 1);
            CHECK(!op.entry.err && !memcmp(word, "word", 4));
        }
        MUST(fi_cntr_add(counter, 1)), MUST(fi_wait(set, 0)), EXPECT(fi_wait(set, 5), -FI_ETIMEDOUT);
        /* A counter that comes back to a value has changed all the same. */
        MUST(fi_cntr_set(counter, 0)), MUST(fi_cntr_add(counter, 1)), MUST(fi_wait(set, 0));
        MUST(fi_cq_signal(nodes[1].cq)), MUST(fi_wait(set, 0)), EXPECT(fi_wait(set, 5), -FI_ETIMEDOUT);
        EXPECT(fi_eq_write(eq, FI_NOTIFY, "event", 5, 0), 5), MUST(fi_wait(set, 0));

        EXPECT(fi_close(&set->fid), -FI_EBUSY);
        for (int i = 0; i < 2; i++) MUST(fi_close(&nodes[i].ep->fid)), MUST(fi_close(&nodes[i].cq->fid));
        MUST(fi_close(&counter->fid)), MUST(fi_close(&eq->fid));
        EXPECT(fi_wait(set, 5), -FI_ETIMEDOUT), MUST(fi_close(&set->fid));
    }
    dismiss(me, &peer), close_node(me);
}

/* Two threads that sleep on them are played by one, which looks at their descriptors. */
SCENARIO(a_wait_set_does_not_take_the_wake_ups_of_its_objects) {
    struct node *me = open_node((struct setup){0});
    struct fid_wait *set;
    struct pollfd descriptor = {.events = POLLIN};
    MUST(fi_wait_open(me->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &set));
    struct fid_cntr *counter = counter_in(me, set, NULL);
    MUST(fi_control(&counter->fid, FI_GETWAIT, &descriptor.fd));
    MUST(fi_trywait(me->fabric, &(struct fid *){&counter->fid}, 1)), EXPECT(poll(&descriptor, 1, 0), 0);
    MUST(fi_cntr_add(counter, 1)), MUST(fi_wait(set, 0)), EXPECT(fi_wait(set, 20), -FI_ETIMEDOUT);
    EXPECT(poll(&descriptor, 1, 0), 1);
    MUST(fi_close(&counter->fid)), MUST(fi_close(&set->fid)), close_node(me);
}

/* In Sandia OpenSHMEM's order. */
SCENARIO(counters_and_queues_may_be_bound_after_enabling) {
    may_be_relayed("it sends a few words");
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lender, COLD);
    struct window window = borrow(me, &peer);
    struct fid_cntr *writes = counter_in(me, NULL, NULL);
    struct fid_stx *stx;
    struct fid_ep *ep;
    struct op early = {0}, write = {0};
    MUST(fi_endpoint(me->domain, me->info, &ep, NULL));
    MUST(fi_ep_bind(ep, &me->av->fid, 0)), MUST(fi_ep_bind(ep, &me->cq->fid, FI_RECV)), MUST(fi_enable(ep));
    EXPECT(fi_write(ep, "word", 4, NULL, peer.addr, window.base, window.key, &write), -FI_ENOCQ);
    /* Its entry is waiting when the queue comes to serve both sides. */
    MUST(fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &early)), MUST(fi_cancel(&ep->fid, &early));

    MUST(fi_stx_context(me->domain, NULL, &stx, NULL)), MUST(fi_ep_bind(ep, &stx->fid, 0));
    MUST(fi_ep_bind(ep, &writes->fid, FI_WRITE)), MUST(fi_ep_bind(ep, &me->cq->fid, FI_TRANSMIT)), MUST(fi_enable(ep));
    MUST(fi_write(ep, "word", 4, NULL, peer.addr, window.base, window.key, &write));
    MUST(fi_cntr_wait(writes, 1, patience * 1000));
    CHECK(await(me, &early) == FI_ECANCELED && !await(me, &write));
    MUST(fi_close(&stx->fid)), EXPECT(fi_close(&writes->fid), -FI_EBUSY);
    MUST(fi_close(&ep->fid)), MUST(fi_close(&writes->fid));
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(an_alias_has_default_flags_of_its_own) {
    may_be_relayed("it sends a few words");
    struct node *me = open_node((struct setup){.selective = true});
    fi_addr_t self = insert(me, me->name);
    struct fid_ep *alias = NULL;
    struct op silent = {0}, reported = {0};
    uint64_t flags = FI_TRANSMIT;
    EXPECT(fi_ep_alias(me->ep, &alias, FI_COMPLETION), -FI_EINVAL);
    EXPECT(fi_ep_alias(me->ep, &alias, FI_TRANSMIT | FI_TRIGGER), -FI_EBADFLAGS);
    MUST(fi_ep_alias(me->ep, &alias, FI_TRANSMIT | FI_COMPLETION));
    CHECK(!fi_control(&me->ep->fid, FI_GETOPSFLAG, &flags) && !flags);
    MUST(fi_tsend(me->ep, "a", 1, NULL, self, 1, &silent)), MUST(fi_tsend(alias, "b", 1, NULL, self, 1, &reported));
    for (char letter = 'a', got; letter <= 'b'; letter++) receive_now(me, self, &got, 1, 1), EXPECT(got, letter);
    CHECK(!await(me, &reported) && !silent.endings);
    EXPECT(fi_close(&me->ep->fid), -FI_EBUSY), MUST(fi_close(&alias->fid)), close_node(me);
}
