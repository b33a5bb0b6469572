/* Scalable endpoints. */
#include "harness.h"
#include <pthread.h>

enum { CONTEXTS = 3, BITS = 2 };

/* Each of its nodes has the receive context of one index, and the queue of both. */
struct scalable {
    struct fid_ep *whole, *tx[CONTEXTS];
    struct node nodes[CONTEXTS];
    char name[FI_NAME_MAX];
    fi_addr_t peer;
};

static struct scalable *open_scalable(struct node *me) {
    struct scalable *it = calloc(1, sizeof *it);
    struct fi_info *info = fi_dupinfo(me->info);
    struct fid_av *av;
    info->ep_attr->tx_ctx_cnt = info->ep_attr->rx_ctx_cnt = CONTEXTS;
    MUST(fi_scalable_ep(me->domain, info, &it->whole, NULL)), fi_freeinfo(info);
    MUST(fi_av_open(me->domain, &(struct fi_av_attr){.rx_ctx_bits = BITS}, &av, NULL));
    MUST(fi_scalable_ep_bind(it->whole, &av->fid, 0));
    for (int i = 0; i < CONTEXTS; i++) {
        struct node *node = memcpy(&it->nodes[i], me, sizeof *me);
        node->av = av;
        MUST(fi_cq_open(me->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC}, &node->cq, NULL));
        MUST(fi_tx_context(it->whole, i, NULL, &it->tx[i], NULL)), MUST(fi_rx_context(it->whole, i, NULL, &node->ep, NULL));
        MUST(fi_ep_bind(it->tx[i], &node->cq->fid, FI_TRANSMIT)), MUST(fi_enable(it->tx[i]));
        MUST(fi_ep_bind(node->ep, &node->cq->fid, FI_RECV)), MUST(fi_enable(node->ep));
    }
    MUST(fi_enable(it->whole)), MUST(fi_getname(&it->whole->fid, it->name, &(size_t){FI_NAME_MAX}));
    return it;
}

static struct scalable *meet(struct node *me, struct peer *peer) {
    struct scalable *it = open_scalable(me);
    char name[FI_NAME_MAX];
    put(peer, it->name, sizeof name), get(NULL, peer, name, sizeof name);
    return it->peer = insert(it->nodes, name), it;
}

/* In Open MPI's order: the queues go before the endpoint does. */
static void close_scalable(struct scalable *it) {
    for (int i = 0; i < CONTEXTS; i++) {
        EXPECT(fi_close(&it->whole->fid), -FI_EBUSY), MUST(fi_close(&it->tx[i]->fid));
        EXPECT(fi_close(&it->nodes[i].cq->fid), -FI_EBUSY), MUST(fi_close(&it->nodes[i].ep->fid));
        MUST(fi_close(&it->nodes[i].cq->fid));
    }
    MUST(fi_close(&it->whole->fid)), MUST(fi_close(&it->nodes->av->fid)), free(it);
}

static void pump_all(struct scalable *it) {
    for (int i = 0; i < CONTEXTS; i++) pump(&it->nodes[i]);
}

#define UNTIL_ALL(it, condition) UNTIL((it)->nodes, (pump_all(it), (condition)))

struct worker { struct scalable *scalable; int index; };

/* Sends to every context of the peer, and takes what each of those sends. */
static void *exchange_on_one_context(void *argument) {
    struct scalable *it = ((struct worker *)argument)->scalable;
    int own = ((struct worker *)argument)->index;
    struct node *node = &it->nodes[own];
    for (int round = 0; round < scaled(20); round++) {
        size_t length = (size_t[]){8, 5000, LARGE}[round % 3];
        struct op sends[CONTEXTS] = {0}, receives[CONTEXTS] = {0};
        void *out[CONTEXTS], *in[CONTEXTS];
        for (int other = 0; other < CONTEXTS; other++) {
            out[other] = patterned(length, round + 3 * own + 11 * other), in[other] = pages(length);
            /* A source is the whole peer, with or without a context in its address. */
            fi_addr_t source = round % 2 ? it->peer : fi_rx_addr(it->peer, own, BITS);
            POST(node, fi_trecv(node->ep, in[other], length, NULL, source, other, 0, &receives[other]));
            POST(node, fi_tsend(it->tx[own], out[other], length, NULL, fi_rx_addr(it->peer, other, BITS), own, &sends[other]));
        }
        for (int other = 0; other < CONTEXTS; other++) {
            MUST(await(node, &receives[other])), MUST(await(node, &sends[other]));
            CHECK(has_pattern(in[other], length, round + 3 * other + 11 * own) && receives[other].source == it->peer);
            munmap(out[other], length), munmap(in[other], length);
        }
    }
    return NULL;
}

static void exchange_on_every_context(struct node *me, struct peer *peer) {
    struct scalable *it = meet(me, peer);
    struct worker workers[CONTEXTS];
    pthread_t threads[CONTEXTS];
    for (int i = 0; i < CONTEXTS; i++) workers[i] = (struct worker){it, i}, MUST(pthread_create(&threads[i], NULL, exchange_on_one_context, &workers[i]));
    for (int i = 0; i < CONTEXTS; i++) MUST(pthread_join(threads[i], NULL));
    close_scalable(it);
}

SCENARIO(threads_on_contexts_reach_every_context_of_a_peer) {
    may_be_relayed("eighteen links each begin with relayed packets");
    /* Public ones check each other's addresses, context by context. */
    for (int is_private = 0; is_private < 2; is_private++) {
        struct setup setup = {.threading = FI_THREAD_COMPLETION, .more_caps = FI_SOURCE | FI_NAMED_RX_CTX, .plain_names = !is_private, .cold = true};
        struct node *me = open_node(setup);
        struct peer peer = start(me, exchange_on_every_context, setup);
        exchange_on_every_context(me, &peer);
        finish(me, &peer), close_node(me);
    }
}

static int listening_ports(void) {
    int count = 0;
    for (int fd = 0; fd < 1024; fd++) {
        struct sockaddr_in address = {0};
        if (!getsockname(fd, (void *)&address, &(socklen_t){sizeof address})) count += address.sin_family == AF_INET;
    }
    return count;
}

SCENARIO(contexts_share_one_port_and_serve_a_plain_peer) {
    progress_only_in_calls();
    may_be_relayed("it sends a few words");
    struct node *me = open_node((struct setup){0}), plain = *me;
    int ports = listening_ports(), descriptors;
    struct scalable *it = open_scalable(me);
    if (strcmp(paths, "bridge")) EXPECT(listening_ports(), ports + 1);
    struct fid_ep *context;
    EXPECT(fi_tx_context(it->whole, CONTEXTS, NULL, &context, NULL), -FI_EINVAL);
    EXPECT(fi_tx_context(it->whole, 0, NULL, &context, NULL), -FI_EBUSY);
    EXPECT(fi_tx_context(me->ep, 0, NULL, &context, NULL), -FI_ENOSYS);
    EXPECT(fi_tinject(it->whole, "", 0, 0, 0), -FI_ENOSYS);

    plain.av = it->nodes->av, plain.ep = add_endpoint(&plain, plain.name);
    fi_addr_t to_plain = insert(&plain, plain.name), to_scalable = insert(&plain, it->name);
    struct node *last = &it->nodes[CONTEXTS - 1];
    struct op got = {0}, reply = {0}, nowhere = {0}, write = {0};
    char word[4], target[4];
    struct window at;
    struct fid_mr *region = expose(me, target, 4, FI_REMOTE_WRITE, &at);
    /* Only the last context is polled, so its dials cannot depend on the first. */
    MUST(fi_trecv(last->ep, word, 4, NULL, to_plain, 1, 0, &got)), MUST(fi_trecv(plain.ep, word, 4, NULL, to_scalable, 2, 0, &reply));
    POST(last, (pump(&plain), fi_tinject(plain.ep, "ping", 4, fi_rx_addr(to_scalable, CONTEXTS - 1, BITS), 1)));
    UNTIL(last, (pump(&plain), got.endings));
    POST(last, (pump(&plain), fi_tinject(it->tx[CONTEXTS - 1], "pong", 4, to_plain, 2)));
    UNTIL(last, (pump(&plain), reply.endings));
    CHECK(!got.entry.err && !reply.entry.err && !memcmp(word, "pong", 4));
    /* Its own contexts reach each other, too. */
    MUST(fi_write(it->tx[1], "word", 4, NULL, to_scalable, at.base, at.key, &write));
    UNTIL_ALL(it, write.endings), CHECK(!write.entry.err && !memcmp(target, "word", 4));

    MUST(fi_tsend(plain.ep, "lost", 4, NULL, fi_rx_addr(to_scalable, CONTEXTS, BITS), 1, &nowhere));
    UNTIL_ALL(it, (pump(&plain), nowhere.endings)), EXPECT(nowhere.entry.err, FI_ECONNREFUSED);
    MUST(fi_close(&region->fid)), MUST(fi_close(&plain.ep->fid)), close_scalable(it);
    descriptors = open_descriptors(), close_scalable(open_scalable(me)), EXPECT(open_descriptors(), descriptors);
    close_node(me);
}

SCENARIO(closing_a_context_gives_its_buffers_back_and_spares_the_other_side) {
    may_be_relayed("its long messages are never pulled");
    struct node *me = open_node((struct setup){0});
    struct scalable *it = open_scalable(me);
    struct node *first = &it->nodes[0], *second = &it->nodes[1];
    fi_addr_t self = insert(first, it->name), to_second = fi_rx_addr(self, 1, BITS);
    struct op discarded = {0}, kept = {0}, sent = {0}, again = {0};
    void *in = pages(LARGE), *out = patterned(LARGE, 1);
    char word[4];
    MUST(fi_trecv(second->ep, in, LARGE, NULL, FI_ADDR_UNSPEC, 1, 0, &discarded));
    MUST(fi_close(&second->ep->fid)), munmap(in, LARGE);
    MUST(fi_tsend(it->tx[0], out, LARGE, NULL, to_second, 1, &discarded));
    MUST(fi_trecv(first->ep, word, 4, NULL, self, 2, 0, &kept));
    for (double end = now() + 0.05; now() < end;) pump_all(it);
    MUST(fi_close(&it->tx[0]->fid)), munmap(out, LARGE);
    MUST(fi_tsend(it->tx[1], "word", 4, NULL, self, 2, &sent));
    UNTIL_ALL(it, kept.endings && sent.endings), CHECK(!kept.entry.err && !sent.entry.err);

    /* Both can be opened again. */
    MUST(fi_tx_context(it->whole, 0, NULL, &it->tx[0], NULL)), MUST(fi_ep_bind(it->tx[0], &first->cq->fid, FI_TRANSMIT | FI_RECV));
    MUST(fi_rx_context(it->whole, 1, NULL, &second->ep, NULL)), MUST(fi_ep_bind(second->ep, &second->cq->fid, FI_RECV));
    MUST(fi_trecv(second->ep, word, 4, NULL, self, 1, 0, &again)), POST(first, (pump_all(it), fi_tinject(it->tx[0], "more", 4, to_second, 1)));
    UNTIL_ALL(it, again.endings), CHECK(!again.entry.err && !memcmp(word, "more", 4) && !discarded.endings);
    close_scalable(it), close_node(me);
}

static void sends_from_two_contexts(struct node *me, struct peer *parent) {
    struct scalable *it = meet(me, parent);
    for (int i = 1; i < CONTEXTS; i++) {
        struct op op = {0};
        struct fi_msg_tagged message = {.addr = it->peer, .tag = i, .context = &op};
        MUST(fi_tsendmsg(it->tx[i], &message, FI_DELIVERY_COMPLETE)), MUST(await(&it->nodes[i], &op));
    }
    tell(parent), pause();
}

SCENARIO(a_dead_peer_fails_the_receives_that_name_it_whichever_contexts_it_used) {
    may_be_relayed("it sends two empty messages");
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, sends_from_two_contexts, COLD);
    struct scalable *it = meet(me, &peer);
    struct op never = {0};
    MUST(fi_trecv(it->nodes->ep, NULL, 0, NULL, it->peer, 9, 0, &never));
    hear(it->nodes, &peer), kill_peer(&peer);
    EXPECT(await(it->nodes, &never), FI_ECONNRESET);
    for (int i = 1; i < CONTEXTS; i++) receive_now(it->nodes, it->peer, NULL, 0, i);
    close_scalable(it), close_node(me);
}

static void flood_the_last_context_and_close(struct node *me, struct peer *peer) {
    static char message[4000];
    struct scalable *it = meet(me, peer);
    for (int i = 0; i < 3000; i++) POST(it->nodes, (pump_all(it), fi_tinject(it->tx[0], message, sizeof message, fi_rx_addr(it->peer, CONTEXTS - 1, BITS), 1)));
    tell(peer), UNTIL_ALL(it, has_spoken(peer)), hear(NULL, peer);
    alarm(patience), close_scalable(it), alarm(0);
}

SCENARIO(endpoints_that_owe_each_others_contexts_injects_both_close) {
    setenv("RIPSTOP_RECEIVE_BUDGET", "4M", 1);
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, flood_the_last_context_and_close, COLD);
    flood_the_last_context_and_close(me, &peer);
    finish(me, &peer), close_node(me);
}

static struct fi_domain_attr offered(const char *provider, size_t contexts, uint64_t tag_format) {
    struct fi_info *hints = hints_for((struct setup){.provider = provider}), *info;
    hints->ep_attr->tx_ctx_cnt = contexts, hints->ep_attr->mem_tag_format = tag_format;
    MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    struct fi_domain_attr attr = *info->domain_attr;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_stx *stx;
    EXPECT(info->ep_attr->tx_ctx_cnt, contexts ? contexts : 1);
    MUST(fi_fabric(info->fabric_attr, &fabric, NULL)), MUST(fi_domain(fabric, info, &domain, NULL));
    EXPECT(fi_stx_context(domain, NULL, &stx, NULL), attr.max_ep_stx_ctx ? 0 : -FI_ENOSYS);
    if (attr.max_ep_stx_ctx) MUST(fi_close(&stx->fid));
    MUST(fi_close(&domain->fid)), MUST(fi_close(&fabric->fid)), fi_freeinfo(hints), fi_freeinfo(info);
    return attr;
}

SCENARIO(contexts_are_offered_unasked_only_where_they_do_no_harm) {
    CHECK(offered("ripstop", 0, 0).max_ep_tx_ctx > 1 && offered("ripstop", 0, 0).max_ep_stx_ctx);
    CHECK(offered("tcp", 0, 0).max_ep_tx_ctx == 1 && !offered("tcp", 0, 0).max_ep_stx_ctx);
    CHECK(offered("tcp", 4, 0).max_ep_tx_ctx >= 4 && offered("tcp", FI_SHARED_CONTEXT, 0).max_ep_stx_ctx);
    /* MPICH's hints. */
    CHECK(!offered("ripstop", 0, 0x0003ffffffffffff).max_ep_stx_ctx);
}
