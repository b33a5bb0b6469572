/* One call of fi_getinfo, with ordinary capabilities and one other hint, so that a difference names its cause. */
#include "differential.h"

/* How an answer must compare with its hint. Some are only shown. */
enum rule { SHOWN, AT_LEAST, ALL_BITS };

#define EACH_HINT(X) \
    X(mode, SHOWN, FI_CONTEXT, FI_CONTEXT2, FI_MSG_PREFIX, FI_RX_CQ_DATA, FI_ASYNC_IOV) \
    X(addr_format, SHOWN, FI_FORMAT_UNSPEC, FI_SOCKADDR, FI_SOCKADDR_IN) \
    X(tx_attr->op_flags, SHOWN, FI_COMPLETION, FI_INJECT, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE) \
    X(tx_attr->op_flags, SHOWN, FI_COMMIT_COMPLETE) \
    X(tx_attr->msg_order, ALL_BITS, FI_ORDER_SAS, FI_ORDER_RAW | FI_ORDER_WAW, FI_ORDER_RMA_RAR, FI_ORDER_ATOMIC_WAW) \
    X(tx_attr->comp_order, ALL_BITS, FI_ORDER_STRICT) \
    X(tx_attr->inject_size, AT_LEAST, 1, 64, 128, 4096) \
    X(tx_attr->inject_size, AT_LEAST, 8192, 16384) \
    X(tx_attr->size, AT_LEAST, 1, 1024, 65536) \
    X(tx_attr->size, AT_LEAST, SIZE_MAX) \
    X(tx_attr->iov_limit, AT_LEAST, 1, 4) \
    X(tx_attr->rma_iov_limit, AT_LEAST, 1) \
    X(tx_attr->rma_iov_limit, AT_LEAST, 2, 4) \
    X(tx_attr->tclass, SHOWN, FI_TC_BULK_DATA, FI_TC_LOW_LATENCY) \
    X(rx_attr->op_flags, SHOWN, FI_COMPLETION) \
    X(rx_attr->msg_order, ALL_BITS, FI_ORDER_SAS, FI_ORDER_SAW) \
    X(rx_attr->comp_order, ALL_BITS, FI_ORDER_STRICT, FI_ORDER_DATA) \
    X(rx_attr->total_buffered_recv, SHOWN, 65536) \
    X(rx_attr->size, AT_LEAST, 1, 1024, 65536) \
    X(rx_attr->iov_limit, AT_LEAST, 1, 4) \
    X(ep_attr->max_msg_size, AT_LEAST, 1, 1ull << 31) \
    X(ep_attr->max_msg_size, AT_LEAST, 1ull << 40, SIZE_MAX) \
    X(ep_attr->max_order_raw_size, AT_LEAST, 8, 1 << 30, SIZE_MAX) \
    X(ep_attr->max_order_waw_size, AT_LEAST, 8, 1 << 30, SIZE_MAX) \
    X(ep_attr->mem_tag_format, SHOWN, 0xffff, 0x30ff, UINT64_MAX) \
    X(ep_attr->protocol, SHOWN, FI_PROTO_SOCK_TCP, FI_PROTO_XNET) \
    X(ep_attr->tx_ctx_cnt, SHOWN, 1, 2) \
    X(ep_attr->rx_ctx_cnt, SHOWN, 1, 2) \
    X(domain_attr->threading, SHOWN, FI_THREAD_UNSPEC, FI_THREAD_SAFE, FI_THREAD_DOMAIN, FI_THREAD_COMPLETION) \
    X(domain_attr->control_progress, SHOWN, FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL) \
    X(domain_attr->data_progress, SHOWN, FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL) \
    X(domain_attr->data_progress, SHOWN, FI_PROGRESS_UNSPEC) \
    X(domain_attr->resource_mgmt, SHOWN, FI_RM_UNSPEC, FI_RM_ENABLED, FI_RM_DISABLED) \
    X(domain_attr->av_type, SHOWN, FI_AV_UNSPEC, FI_AV_MAP, FI_AV_TABLE) \
    X(domain_attr->mr_mode, SHOWN, FI_MR_UNSPEC) \
    X(domain_attr->mr_mode, SHOWN, FI_MR_BASIC, FI_MR_SCALABLE) \
    X(domain_attr->mr_mode, SHOWN, FI_MR_LOCAL, FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY, FI_MR_ENDPOINT | FI_MR_RAW) \
    X(domain_attr->mr_key_size, AT_LEAST, 4, 8) \
    X(domain_attr->cq_data_size, AT_LEAST, 4, 8, 16) \
    X(domain_attr->cq_cnt, AT_LEAST, 1, 256) \
    X(domain_attr->ep_cnt, AT_LEAST, 1, 256) \
    X(domain_attr->mr_iov_limit, AT_LEAST, 1) \
    X(domain_attr->caps, ALL_BITS, FI_LOCAL_COMM, FI_REMOTE_COMM)

static const uint64_t PRIMARY = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SEND | FI_RECV | FI_READ |
                                FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

static uint64_t draw_caps(enum fi_ep_type type) {
    uint64_t asked = type == FI_EP_MSG ? FI_MSG : ONE_OF(FI_MSG, FI_TAGGED, FI_MSG | FI_TAGGED);
    asked |= ONE_OF(0, 0, FI_SEND, FI_RECV, FI_SEND | FI_RECV);
    asked |= ONE_OF(0, FI_RMA, FI_RMA | FI_READ | FI_REMOTE_READ, FI_RMA | FI_WRITE, FI_RMA | FI_RMA_EVENT);
    if (type == FI_EP_RDM && (asked & (FI_SEND | FI_RECV)) != FI_SEND) asked |= ONE_OF(0, FI_DIRECTED_RECV, FI_SOURCE);
    return asked | ONE_OF(0, 0, FI_LOCAL_COMM, FI_REMOTE_COMM);
}

static struct fi_info *ask(const char *topic, uint32_t version, const char *service, uint64_t flags, struct fi_info *hints) {
    struct fi_info *offer = NULL;
    result_code(topic, "fi_getinfo", fi_getinfo(version, "127.0.0.1", service, flags, hints, &offer));
    return offer;
}

static void trace_answer(const char *topic, enum rule rule, uint64_t asked, uint64_t given) {
    if (rule == SHOWN) result(topic, "given", "%#lx", given);
    else result(topic, "met", "%d", rule == AT_LEAST ? given >= asked : (given & asked) == asked);
}

static void trace_address(const char *field, const struct sockaddr_in *address, size_t length) {
    if (address) result("offer", field, "%s:%d in %zu bytes", inet_ntoa(address->sin_addr), ntohs(address->sin_port), length);
    else result("offer", field, "none");
}

static void ask_for_an_address(uint32_t version, struct fi_info *hints) {
    const char *service = (const char *[]){NULL, "0", "7471", "echo"}[draw(4)];
    uint64_t flags = ONE_OF(0, FI_SOURCE, FI_SOURCE | FI_NUMERICHOST);
    step("the service %s with %#lx", service ? service : "NULL", flags);
    struct fi_info *offer = ask(service && *service == 'e' ? "a service by name" : "an address", version, service, flags, hints);
    if (!offer) return;
    trace_address("src_addr", offer->src_addr, offer->src_addrlen), trace_address("dest_addr", offer->dest_addr, offer->dest_addrlen);
    result("offer", "provider", "%s of type %d", offer->fabric_attr->prov_name, offer->ep_attr->type);
    result("offer", "protocol", "%u", offer->ep_attr->protocol);
    result("offer", "api_version", "%x", offer->fabric_attr->api_version);
    result("offer", "lacks", "%s", flag_names(hints->caps & ~offer->caps));
    result("offer", "primary caps", "%s", flag_names(offer->caps & PRIMARY));
    result("offer", "primary transmit caps", "%s", flag_names(offer->tx_attr->caps & PRIMARY));
    result("offer", "primary receive caps", "%s", flag_names(offer->rx_attr->caps & PRIMARY));
    fi_freeinfo(offer);
}

/* The ways to name a place, or an earlier answer, without a node. */
static void ask_again(uint32_t version, struct fi_info *hints) {
    enum way { WHOLE, NAMES, SOURCE, DESTINATION, WAYS } way = draw(WAYS);
    struct fi_info *first, *offer;
    step("asking again in the way %d", way);
    MUST(fi_getinfo(version, "127.0.0.1", "7471", way == DESTINATION ? 0 : FI_SOURCE, hints, &first));
    struct fi_info *again = fi_dupinfo(way == WHOLE ? first : hints);
    again->addr_format = first->addr_format;
    if (way == NAMES) again->domain_attr->name = strdup(first->domain_attr->name), again->fabric_attr->name = strdup(first->fabric_attr->name);
    if (way == SOURCE) again->src_addr = memcpy(malloc(first->src_addrlen), first->src_addr, again->src_addrlen = first->src_addrlen);
    if (way == DESTINATION) again->dest_addr = memcpy(malloc(first->dest_addrlen), first->dest_addr, again->dest_addrlen = first->dest_addrlen);
    int code = fi_getinfo(version, NULL, NULL, 0, again, &offer);
    result_code("asking again", "fi_getinfo", code);
    if (!code) {
        trace_address("src_addr", offer->src_addr, offer->src_addrlen), trace_address("dest_addr", offer->dest_addr, offer->dest_addrlen);
        result("offer", "fabric", "%s", offer->fabric_attr->name), result("offer", "domain", "%s", offer->domain_attr->name);
        fi_freeinfo(offer);
    }
    fi_freeinfo(first), fi_freeinfo(again);
}

#define ONE(...) +1
#define TRY(field, rule, ...) \
    if (!chosen--) { \
        const char *topic = #field " of " #__VA_ARGS__; \
        uint64_t value = hints->field = ONE_OF(__VA_ARGS__); \
        step("%s = %#lx", #field, value); \
        struct fi_info *offer = ask(topic, version, NULL, FI_SOURCE, hints); \
        if (offer) trace_answer(topic, rule, value, offer->field), fi_freeinfo(offer); \
    }

void hints_round(void) {
    struct fi_info *hints = tcp_hints(ONE_OF(FI_EP_RDM, FI_EP_RDM, FI_EP_MSG));
    uint32_t version = draw_version();
    uint64_t chosen = draw(0 EACH_HINT(ONE));
    hints->caps = draw_caps(hints->ep_attr->type);
    step("hints of version %x for type %d with %s", version, hints->ep_attr->type, flag_names(hints->caps));
    if (chance(20)) ask_for_an_address(version, hints);
    else if (chance(10)) ask_again(version, hints);
    else { EACH_HINT(TRY) }
    fi_freeinfo(hints);
}
