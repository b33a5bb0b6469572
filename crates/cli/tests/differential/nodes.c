/* The endpoints, each with a fabric and a domain of its own. */
#include "differential.h"

struct node nodes[NODES_MAX];
size_t node_count;
struct fi_info *info;
uint64_t caps, default_flags[2];
bool connected, shares_receives, round_cancels, round_discards;

static const uint64_t COUNTED[COUNTERS] = {FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE};
static struct fid_pep *listener;

uint32_t draw_version(void) {
    return chance(30) ? FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) : FI_VERSION(1, ONE_OF(4, 5, 6, 9, 11, 14));
}

struct fi_info *tcp_hints(enum fi_ep_type type) {
    struct fi_info *hints = fi_allocinfo();
    hints->ep_attr->type = type;
    hints->fabric_attr->prov_name = strdup("tcp");
    return hints;
}

static void negotiate(void) {
    struct fi_info *hints = tcp_hints(connected ? FI_EP_MSG : FI_EP_RDM);
    uint32_t version = draw_version();
    caps = connected ? FI_MSG : ONE_OF(FI_MSG, FI_TAGGED, FI_MSG | FI_TAGGED, FI_MSG | FI_TAGGED);
    if (chance(80)) caps |= FI_RMA | ONE_OF(0, FI_RMA_EVENT);
    if (!connected && chance(70)) caps |= FI_DIRECTED_RECV;
    if (!connected && chance(50)) caps |= FI_SOURCE;
    if (!connected && caps & FI_MSG && chance(80)) caps |= FI_MULTI_RECV;
    default_flags[TX] = ONE_OF(0, FI_COMPLETION);
    default_flags[TX] |= ONE_OF(0, 0, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE);
    default_flags[RX] = ONE_OF(0, FI_COMPLETION);
    hints->caps = caps;
    if (shares_receives) hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    hints->mode = ONE_OF(0, FI_CONTEXT, FI_CONTEXT | FI_CONTEXT2);
    hints->tx_attr->op_flags = default_flags[TX];
    hints->rx_attr->op_flags = default_flags[RX];
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_SAW | FI_ORDER_RAW | FI_ORDER_WAW;
    hints->domain_attr->threading = ONE_OF(FI_THREAD_UNSPEC, FI_THREAD_SAFE, FI_THREAD_DOMAIN, FI_THREAD_DOMAIN);
    hints->domain_attr->data_progress = ONE_OF(FI_PROGRESS_UNSPEC, FI_PROGRESS_MANUAL);
    int modes = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->mr_mode = version < FI_VERSION(1, 5) ? ONE_OF(FI_MR_BASIC, FI_MR_SCALABLE) : ONE_OF(0, FI_MR_BASIC, modes);
    step("%s endpoints of version %x with %s, mr_mode %#x, threading %d, and the defaults %s and %s", shares_receives ? "Sharing" : connected ? "MSG" : "RDM",
         version, flag_names(caps), hints->domain_attr->mr_mode, hints->domain_attr->threading,
         flag_names(default_flags[TX]), flag_names(default_flags[RX]));
    MUST(fi_getinfo(version, "127.0.0.1", NULL, FI_SOURCE, hints, &info));
    /* Some programs insist on the modes that they offered. */
    if (chance(50)) info->domain_attr->mr_mode = hints->domain_attr->mr_mode;
    fi_freeinfo(hints);
}

static void open_domain(struct node *node) {
    MUST(fi_fabric(info->fabric_attr, &node->fabric, NULL));
    MUST(fi_domain(node->fabric, info, &node->domain, NULL));
    if (connected) MUST(fi_eq_open(node->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &node->eq, NULL));
    else MUST(fi_av_open(node->domain, &(struct fi_av_attr){.type = ONE_OF(FI_AV_MAP, FI_AV_TABLE)}, &node->av, NULL));
}

static void open_endpoint(struct node *node, struct fi_info *own) {
    node->format = ONE_OF(FI_CQ_FORMAT_CONTEXT, FI_CQ_FORMAT_MSG, FI_CQ_FORMAT_DATA, FI_CQ_FORMAT_TAGGED, FI_CQ_FORMAT_TAGGED);
    node->may_block = chance(30);
    bool one_queue = chance(50), counts = chance(60);
    MUST(fi_endpoint(node->domain, own, &node->ep, NULL));
    MUST(fi_ep_bind(node->ep, connected ? &node->eq->fid : &node->av->fid, 0));
    node->receives = node->ep;
    if (shares_receives) {
        MUST(fi_srx_context(node->domain, info->rx_attr, &node->receives, NULL));
        MUST(fi_ep_bind(node->ep, &node->receives->fid, 0));
    }
    for (enum side side = TX; side <= RX; side++) {
        struct fi_cq_attr attr = {.format = node->format, .wait_obj = node->may_block ? FI_WAIT_UNSPEC : FI_WAIT_NONE};
        attr.size = ONE_OF(0, 4, 1024);
        if (side == RX && one_queue) node->cqs[RX] = node->cqs[TX];
        else MUST(fi_cq_open(node->domain, &attr, &node->cqs[side], NULL));
        node->selective[side] = chance(30);
        uint64_t flags = (side == TX ? FI_TRANSMIT : FI_RECV) | (node->selective[side] ? FI_SELECTIVE_COMPLETION : 0);
        MUST(fi_ep_bind(node->ep, &node->cqs[side]->fid, flags));
    }
    for (size_t i = 0; counts && i < (caps & FI_RMA_EVENT ? 6 : caps & FI_RMA ? 4 : 2); i++) {
        MUST(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_NONE}, &node->counters[i], NULL));
        MUST(fi_ep_bind(node->ep, &node->counters[i]->fid, COUNTED[i]));
    }
    /* Stock reports a cancel only to a queue of the context's own. */
    if (shares_receives) MUST(fi_ep_bind(node->receives, &node->cqs[RX]->fid, FI_RECV));
    if (shares_receives && counts) MUST(fi_ep_bind(node->receives, &node->counters[1]->fid, FI_RECV));
    MUST(fi_enable(node->ep));
    step("node %td has %d queues of format %d, selective %d and %d", node - nodes, 2 - one_queue, node->format,
         node->selective[TX], node->selective[RX]);
}

struct event {
    uint32_t kind;
    long length;
    union { struct fi_eq_cm_entry entry; char room[512]; };
};

static bool read_event(struct node *node, struct event *event) {
    if (event->length <= 0) event->length = fi_eq_read(node->eq, &event->kind, event->room, sizeof event->room, 0);
    return event->length != -FI_EAGAIN;
}

static void trace_event(const char *topic, struct event *event, struct fid *subject) {
    result_code(topic, "length", event->length);
    if (event->length < 0) give_up(topic, event->length);
    result(topic, "kind", "%u", event->kind);
    result(topic, "names its object", "%d", event->entry.fid == subject);
    result(topic, "data", "%lx", checksum(event->entry.data, event->length - sizeof event->entry));
}

static void connect_nodes(struct node *server, struct node *client) {
    struct event request = {0}, accepted = {0}, answered = {0};
    struct sockaddr_in name;
    char data[256];
    size_t asked = ONE_OF(0, 1, 56, sizeof data), told = ONE_OF(0, 1, 56, sizeof data);
    MUST(fi_passive_ep(server->fabric, info, &listener, NULL));
    MUST(fi_pep_bind(listener, &server->eq->fid, 0));
    MUST(fi_listen(listener));
    MUST(fi_getname(&listener->fid, &name, &(size_t){sizeof name}));
    open_endpoint(client, info);
    fill(data, sizeof data);
    MUST(fi_connect(client->ep, &name, asked ? data : NULL, asked));
    UNTIL((read_event(client, &answered), read_event(server, &request)));
    trace_event("connection request", &request, &listener->fid);
    open_endpoint(server, request.entry.info);
    fi_freeinfo(request.entry.info);
    fill(data, sizeof data);
    MUST(fi_accept(server->ep, told ? data : NULL, told));
    UNTIL((read_event(client, &answered), read_event(server, &accepted)) && read_event(client, &answered));
    trace_event("accepted", &accepted, &server->ep->fid), trace_event("connected", &answered, &client->ep->fid);
    struct sockaddr_in peer;
    result_code("fi_getpeer", "code", fi_getpeer(client->ep, &peer, &(size_t){sizeof peer}));
    result("fi_getpeer", "is the listener", "%d", peer.sin_port == name.sin_port);
}

void open_nodes(void) {
    connected = chance(30), shares_receives = connected && chance(40);
    node_count = connected ? 2 : NODES_MAX;
    negotiate();
    for (size_t i = 0; i < node_count; i++) open_domain(&nodes[i]);
    if (connected) return connect_nodes(&nodes[0], &nodes[1]);
    struct sockaddr_in names[NODES_MAX];
    for (size_t i = 0; i < node_count; i++) {
        open_endpoint(&nodes[i], info);
        MUST(fi_getname(&nodes[i].ep->fid, &names[i], &(size_t){sizeof *names}));
        nodes[i].name = names[i];
    }
    for (size_t i = 0; i < node_count; i++)
        MUST(fi_av_insert(nodes[i].av, names, node_count, nodes[i].addresses, 0, NULL) - (int)node_count);
}

void close_nodes(void) {
    step("closing");
    if (connected) {
        struct node *leaver = &nodes[draw(2)], *other = draw_peer(leaver);
        struct event event = {0};
        result_code("fi_shutdown", "code", fi_shutdown(leaver->ep, 0));
        UNTIL(read_event(other, &event));
        trace_event("shut down", &event, &other->ep->fid);
        MUST(fi_close(&listener->fid));
    }
    for (struct node *node = nodes; node < nodes + node_count; node++) {
        MUST(fi_close(&node->ep->fid));
        if (shares_receives) MUST(fi_close(&node->receives->fid));
        for (size_t i = 0; i < COUNTERS; i++)
            if (node->counters[i]) MUST(fi_close(&node->counters[i]->fid));
        if (node->cqs[RX] != node->cqs[TX]) MUST(fi_close(&node->cqs[RX]->fid));
        MUST(fi_close(&node->cqs[TX]->fid));
        if (node->av) MUST(fi_close(&node->av->fid));
        MUST(fi_close(&node->domain->fid));
        if (node->eq) MUST(fi_close(&node->eq->fid));
        MUST(fi_close(&node->fabric->fid));
    }
    fi_freeinfo(info);
}

struct node *draw_peer(const struct node *node) {
    bool itself = !connected && chance(10);
    return &nodes[(node - nodes + (itself ? 0 : 1 + draw(node_count - 1))) % node_count];
}

fi_addr_t address_of(const struct node *peer, const struct node *at) { return at->addresses[peer - nodes]; }

void trace_counters(void) {
    static uint64_t before[NODES_MAX][COUNTERS][2];
    for (size_t n = 0; n < node_count; n++) {
        if (nodes[n].counters[0]) step("the counters of node %zu", n);
        for (size_t i = 0; i < COUNTERS && nodes[n].counters[i]; i++) {
            uint64_t counts[2] = {fi_cntr_read(nodes[n].counters[i]), fi_cntr_readerr(nodes[n].counters[i])};
            bool receives = COUNTED[i] == FI_RECV;
            result(flag_names(COUNTED[i]), receives && round_discards ? "count with discards" : "count", "%lu", counts[0] - before[n][i][0]);
            result(flag_names(COUNTED[i]), receives && round_cancels ? "errors with cancels" : "errors", "%lu", counts[1] - before[n][i][1]);
            memcpy(before[n][i], counts, sizeof counts);
        }
    }
    round_cancels = round_discards = false;
}
