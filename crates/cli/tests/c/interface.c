/* The calls that involve no peer: discovery, versions, objects and bad arguments. */
#include "harness.h"
#include <dlfcn.h>
#include <rdma/fi_collective.h>
#include <rdma/providers/fi_log.h>

#define API FI_VERSION(1, 17)

SCENARIO(getinfo_lists_ripstop_and_then_its_aliases) {
    struct fi_info *list, *again, *entry;
    const char *names[] = {"ripstop", "tcp", "tcp;ofi_rxm", "shm"};
    MUST(fi_getinfo(fi_version(), NULL, NULL, 0, NULL, &list));
    entry = list;
    for (size_t i = 0; i < COUNT(names); i++) {
        while (strcmp(entry->fabric_attr->prov_name, names[i])) CHECK(i > 0 && (entry = entry->next));
        CHECK(entry->ep_attr->type == FI_EP_RDM && !entry->mode && !entry->domain_attr->mr_mode && entry->nic);
        CHECK(entry->caps & FI_REMOTE_COMM && entry->ep_attr->mem_tag_format >> 63);
        /* An entry, given back as hints, finds itself. */
        MUST(fi_getinfo(API, NULL, NULL, 0, entry, &again));
        CHECK(!strcmp(again->fabric_attr->prov_name, names[i]) && again->caps == entry->caps);
        fi_freeinfo(again);
    }
    CHECK(strstr(fi_tostr(list, FI_TYPE_INFO), "src_addr: fi_sockaddr_in://127.0.0.1:0\n"));
    CHECK(!strcmp(fi_tostr(&(uint64_t){FI_MSG | FI_TAGGED}, FI_TYPE_CAPS), "FI_MSG, FI_TAGGED"));
    char small[6];
    CHECK(!strcmp(fi_tostr_r(small, sizeof small, &list->ep_attr->type, FI_TYPE_EP_TYPE), "FI_EP"));
    fi_freeinfo(list);
    MUST(fi_getinfo(FI_VERSION(2, 7), NULL, NULL, 0, NULL, &list)), fi_freeinfo(list);
    EXPECT(fi_getinfo(FI_VERSION(2, 8), NULL, NULL, 0, NULL, &list), -FI_ENOSYS);
}

#define REFUSED(change) do { \
        struct fi_info *hints = hints_for((struct setup){0}), *list = hints; \
        hints->change; \
        CHECK(fi_getinfo(API, NULL, NULL, 0, hints, &list) == -FI_ENODATA && !list); \
        fi_freeinfo(hints); \
    } while (0)

SCENARIO(what_is_not_built_is_not_offered) {
    REFUSED(caps |= FI_HMEM);
    REFUSED(caps |= FI_COLLECTIVE);
    REFUSED(ep_attr->tx_ctx_cnt = 1000);
    REFUSED(tx_attr->inject_size = MIB);
    REFUSED(tx_attr->comp_order = FI_ORDER_STRICT);
    REFUSED(addr_format = FI_SOCKADDR_IB);
    REFUSED(domain_attr->name = strdup("no-such-interface"));

    struct node *me = open_node((struct setup){0});
    struct fid_ep *ep;
    EXPECT(fi_barrier(me->ep, 0, NULL), -FI_ENOSYS);
    EXPECT(fi_open_ops(&me->domain->fid, "any", 0, (void **)&ep, NULL), -FI_ENOSYS);
    close_node(me);
}

/* Ends at a page that cannot be touched. */
static void *guarded(size_t length) {
    size_t page = getpagesize();
    char *start = pages(2 * page);
    MUST(mprotect(start + page, page, PROT_NONE));
    return start + page - length;
}

SCENARIO(old_callers_have_short_structures) {
    const struct { const char *node; size_t info, tx, ep, domain; } layouts[] = {
        {"FABRIC_1.0", 112, 72, 80, 120}, {"FABRIC_1.1", 112, 72, 96, 184}, {"FABRIC_1.2", 120, 72, 96, 184},
        {"FABRIC_1.3", 120, 80, 96, 192}, {"FABRIC_1.7", 120, 80, 96, 200}, {"FABRIC_1.8", 120, 80, 96, 208},
        {"FABRIC_1.9", 120, 80, 96, 224}, {"FABRIC_1.10", 120, 80, 104, 232},
    };
    for (size_t i = 0; i < COUNT(layouts); i++) {
        __typeof__(fi_getinfo) *getinfo = dlvsym(RTLD_DEFAULT, "fi_getinfo", layouts[i].node);
        __typeof__(fi_dupinfo) *dupinfo = dlvsym(RTLD_DEFAULT, "fi_dupinfo", layouts[i].node);
        __typeof__(fi_freeinfo) *freeinfo = dlvsym(RTLD_DEFAULT, "fi_freeinfo", layouts[i].node);
        struct fi_info *hints = guarded(layouts[i].info), *list;
        hints->tx_attr = guarded(layouts[i].tx);
        hints->ep_attr = guarded(layouts[i].ep);
        hints->domain_attr = guarded(layouts[i].domain);
        hints->domain_attr->threading = FI_THREAD_ENDPOINT;
        MUST(getinfo(FI_VERSION(1, 0), NULL, NULL, 0, hints, &list));
        CHECK(list->domain_attr->threading == FI_THREAD_ENDPOINT && list->domain_attr->mr_mode == FI_MR_SCALABLE);
        freeinfo(list), freeinfo(dupinfo(hints));
    }

    const struct { uint32_t api; size_t entry; } entries[] = {{FI_VERSION(1, 4), 72}, {API, 80}, {FI_VERSION(1, 20), 88}};
    for (size_t i = 0; i < COUNT(entries); i++) {
        struct node *me = open_node((struct setup){0}), old = {.info = me->info};
        me->info->fabric_attr->api_version = entries[i].api;
        MUST(fi_fabric(me->info->fabric_attr, &old.fabric, NULL));
        MUST(fi_domain(old.fabric, me->info, &old.domain, NULL));
        MUST(fi_av_open(old.domain, &(struct fi_av_attr){0}, &old.av, NULL));
        MUST(fi_cq_open(old.domain, &(struct fi_cq_attr){0}, &old.cq, NULL));
        old.ep = add_endpoint(&old, old.name);
        MUST(fi_recv(old.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, me));
        MUST(fi_cancel(&old.ep->fid, me));
        struct fi_cq_err_entry *entry = guarded(entries[i].entry);
        CHECK(fi_cq_readerr(old.cq, entry, 0) == 1 && entry->op_context == me && entry->err == FI_ECANCELED);
        CHECK(strstr(fi_cq_strerror(old.cq, entry->prov_errno, NULL, NULL, 0), "never left"));
        if (entries[i].entry == 88) EXPECT(((fi_addr_t *)entry)[10], FI_ADDR_NOTAVAIL);
        void *all[] = {old.ep, old.cq, old.av, old.domain, old.fabric};
        for (size_t k = 0; k < COUNT(all); k++) MUST(fi_close(all[k]));
        close_node(me);
    }
}

SCENARIO(bad_arguments_are_errors) {
    struct node *me = open_node((struct setup){0});
    fi_addr_t self = insert(me, me->name), addr;
    struct fid_fabric *fabric;
    struct fid_ep *ep;
    struct fid_mr *mr, *twin;
    struct iovec many[64] = {0};
    char byte;
    EXPECT(fi_getinfo(API, NULL, NULL, 0, NULL, NULL), -FI_EINVAL);
    EXPECT(fi_getinfo(API, "not an address", NULL, FI_NUMERICHOST, NULL, &(struct fi_info *){0}), -FI_ENODATA);
    EXPECT(fi_fabric(NULL, &fabric, NULL), -FI_EINVAL);
    EXPECT(fi_fabric(&(struct fi_fabric_attr){0}, &fabric, NULL), -FI_EINVAL);
    EXPECT(fi_fabric(&(struct fi_fabric_attr){.prov_name = "gni"}, &fabric, NULL), -FI_ENODEV);
    EXPECT(fi_endpoint(me->domain, NULL, &ep, NULL), -FI_EINVAL);
    EXPECT(fi_cq_open(me->domain, NULL, &(struct fid_cq *){0}, NULL), -FI_EINVAL);
    EXPECT(fi_cq_sread(me->cq, many, 1, NULL, 0), -FI_EINVAL);
    EXPECT(fi_send(me->ep, &byte, 1, NULL, self + 1, NULL), -FI_EINVAL);
    EXPECT(fi_send(me->ep, &byte, 1, NULL, FI_ADDR_UNSPEC, NULL), -FI_EINVAL);
    EXPECT(fi_send(me->ep, NULL, 1, NULL, self, NULL), -FI_EINVAL);
    EXPECT(fi_send(me->ep, &byte, me->info->ep_attr->max_msg_size + 1, NULL, self, NULL), -FI_EMSGSIZE);
    EXPECT(fi_inject(me->ep, pages(MIB), me->info->tx_attr->inject_size + 1, self), -FI_EMSGSIZE);
    EXPECT(fi_sendv(me->ep, many, NULL, COUNT(many), self, NULL), -FI_EINVAL);
    EXPECT(fi_tsendmsg(me->ep, NULL, 0), -FI_EINVAL);
    EXPECT(fi_trecvmsg(me->ep, &(struct fi_msg_tagged){.context = &byte}, FI_CLAIM), -FI_EINVAL);
    EXPECT(fi_trecvmsg(me->ep, &(struct fi_msg_tagged){.addr = self}, FI_DISCARD), -FI_EBADFLAGS);
    EXPECT(fi_atomic(me->ep, &byte, 1, NULL, self, 0, 0, 99, FI_SUM, NULL), -FI_EOPNOTSUPP);
    EXPECT(fi_mr_regv(me->domain, many, COUNT(many), FI_REMOTE_READ, 0, 1, 0, &mr, NULL), -FI_EINVAL);
    MUST(fi_mr_reg(me->domain, &byte, 1, FI_REMOTE_READ, 0, 1, 0, &mr, NULL));
    EXPECT(fi_mr_reg(me->domain, &byte, 1, FI_REMOTE_READ, 0, 1, 0, &twin, NULL), -FI_ENOKEY);
    MUST(fi_close(&mr->fid));
    CHECK(fi_av_insert(me->av, many, 1, &addr, 0, NULL) == 0 && addr == FI_ADDR_NOTAVAIL);
    EXPECT(fi_av_remove(me->av, &addr, 1, 0), -FI_EINVAL);
    size_t length = 0;
    CHECK(fi_getname(&me->ep->fid, NULL, &length) == -FI_ETOOSMALL && length > sizeof(struct sockaddr_in) && length <= FI_NAME_MAX);

    MUST(fi_endpoint(me->domain, me->info, &ep, NULL));
    EXPECT(fi_send(ep, &byte, 1, NULL, self, NULL), -FI_EOPBADSTATE);
    EXPECT(fi_enable(ep), -FI_ENOCQ);
    EXPECT(fi_ep_bind(ep, &me->domain->fid, 0), -FI_EINVAL);
    MUST(fi_ep_bind(ep, &me->cq->fid, FI_TRANSMIT | FI_RECV));
    EXPECT(fi_enable(ep), -FI_ENOAV);
    MUST(fi_close(&ep->fid));
    EXPECT(pump(me), 0);
    close_node(me);
}

SCENARIO(variadic_calls_format_their_arguments) {
    struct fi_provider own = {.name = "own"};
    struct fi_param *list;
    int count, number;
    setenv("FI_OWN_DEPTH", "0x20", 1);
    MUST(fi_param_define(&own, "depth", FI_PARAM_INT, "%d %s %.1f %d %d %d", 1, "two", 3.5, 4, 5, 6));
    CHECK(!fi_param_get(&own, "depth", &number) && number == 32);
    MUST(fi_getparams(&list, &count));
    CHECK(!strcmp(list[0].name, "RIPSTOP_TRANSPORTS") && !strcmp(list[count - 1].help_string, "1 two 3.5 4 5 6"));
    fi_freeparams(list);

    FILE *log = tmpfile();
    char line[200];
    int saved = dup(2);
    dup2(fileno(log), 2);
    fi_log(&own, FI_LOG_WARN, FI_LOG_CORE, "here", 12, "%s %g\n", "pi is", 3.25);
    dup2(saved, 2), rewind(log);
    CHECK(fgets(line, sizeof line, log) && strstr(line, "own: here():12 pi is 3.25\n"));
}

/* Uses all that `info` says that it has, on an endpoint that talks to itself. */
static void exercise(struct fi_info *info) {
    struct node *me = calloc(1, sizeof *me);
    me->info = info;
    MUST(fi_fabric(info->fabric_attr, &me->fabric, NULL));
    MUST(fi_domain(me->fabric, info, &me->domain, NULL));
    MUST(fi_av_open(me->domain, &(struct fi_av_attr){.type = info->domain_attr->av_type}, &me->av, NULL));
    MUST(fi_cq_open(me->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &me->cq, NULL));
    me->ep = add_endpoint(me, me->name);
    fi_addr_t self = insert(me, me->name);
    uint64_t caps = info->caps, out = 5, in[4] = {0}, target = 1;
    struct window window;
    struct fid_mr *mr = expose(me, &target, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
    struct op ops[6] = {0};
#define HAS(wanted) ((caps & (wanted)) == (wanted))
    if (HAS(FI_MSG | FI_SEND | FI_RECV)) {
        MUST(fi_recv(me->ep, &in[0], 8, NULL, self, &ops[0])), POST(me, fi_inject(me->ep, &out, 8, self));
        CHECK(!await(me, &ops[0]) && in[0] == 5 && ops[0].source == (HAS(FI_SOURCE) ? self : FI_ADDR_NOTAVAIL));
    }
    if (HAS(FI_TAGGED | FI_SEND | FI_RECV)) {
        MUST(fi_trecv(me->ep, &in[1], 8, NULL, self, 9, 0, &ops[1])), POST(me, fi_tinject(me->ep, &out, 8, self, 9));
        CHECK(!await(me, &ops[1]) && in[1] == 5);
    }
    if (HAS(FI_RMA | FI_READ | FI_REMOTE_READ))
        CHECK(!fi_read(me->ep, &in[2], 8, NULL, self, window.base, window.key, &ops[2]) && !await(me, &ops[2]) && in[2] == 1);
    if (HAS(FI_ATOMIC | FI_WRITE | FI_REMOTE_WRITE))
        CHECK(!fi_atomic(me->ep, &out, 1, NULL, self, window.base, window.key, FI_UINT64, FI_SUM, &ops[3]) && !await(me, &ops[3]) && target == 6);
    if (HAS(FI_RMA | FI_WRITE | FI_REMOTE_WRITE))
        CHECK(!fi_write(me->ep, &out, 8, NULL, self, window.base, window.key, &ops[4]) && !await(me, &ops[4]) && target == 5);
    MUST(fi_close(&mr->fid));
    close_node(me);
}

SCENARIO(every_offer_opens_and_carries_traffic) {
    may_be_relayed("each endpoint closes after a few words");
    const uint64_t caps[] = {FI_MSG, FI_TAGGED, FI_RMA, FI_ATOMIC, FI_DIRECTED_RECV, FI_SOURCE, FI_SEND, FI_RECV, FI_WRITE, FI_REMOTE_WRITE};
    const uint64_t modes[] = {0, FI_CONTEXT, FI_CONTEXT2 | FI_MSG_PREFIX | FI_ASYNC_IOV | FI_RX_CQ_DATA};
    const int mr_modes[] = {0, FI_MR_BASIC, FI_MR_SCALABLE, FI_MR_LOCAL | FI_MR_VIRT_ADDR, FI_MR_PROV_KEY | FI_MR_ENDPOINT, ~3 & 0xfff, FI_MR_RAW};
    const uint32_t apis[] = {FI_VERSION(1, 0), FI_VERSION(1, 4), FI_VERSION(1, 5), FI_VERSION(1, 9), API, FI_VERSION(1, 20), FI_VERSION(2, 6)};
    const char *providers[] = {"ripstop", "tcp", "tcp;ofi_rxm", "shm"};
    unsigned seed = 1;
#define ANY(array) array[rand_r(&seed) % COUNT(array)]
    for (unsigned subset = 0; subset < 1u << COUNT(caps); subset++) {
        struct fi_info *hints = hints_for((struct setup){.provider = ANY(providers), .mr_mode = ANY(mr_modes)}), *info;
        hints->caps = 0;
        for (size_t i = 0; i < COUNT(caps); i++) hints->caps |= subset >> i & 1 ? caps[i] : 0;
        hints->mode = ANY(modes);
        hints->domain_attr->threading = rand_r(&seed) % 6;
        hints->domain_attr->data_progress = rand_r(&seed) % 3;
        hints->domain_attr->av_type = rand_r(&seed) % 3;
        MUST(fi_getinfo(ANY(apis), NULL, NULL, 0, hints, &info));
        CHECK((info->caps & hints->caps) == hints->caps && !(info->mode & ~hints->mode));
        fi_freeinfo(hints);
        exercise(info);
    }
}

SCENARIO(objects_close_in_any_order) {
    may_be_relayed("each endpoint closes after a few words");
    for (unsigned seed = 0; seed < 60; seed++) {
        struct node *me = open_node((struct setup){.progress = FI_PROGRESS_AUTO, .counters = true, .wait = FI_WAIT_FD});
        struct window window;
        struct fid_ep *unused;
        MUST(fi_endpoint(me->domain, me->info, &unused, NULL));
        MUST(fi_ep_bind(unused, &me->av->fid, 0));
        void *all[] = {me->ep, unused, expose(me, &window, 8, FI_REMOTE_READ, &window), me->local, me->remote, me->cq, me->av, me->domain, me->fabric};
        fi_addr_t self = insert(me, me->name);
        for (unsigned open = COUNT(all), state = seed; open;) {
            void **chosen = &all[rand_r(&state) % COUNT(all)];
            int result = *chosen ? fi_close(*chosen) : -FI_EBUSY;
            if (!result) *chosen = NULL, open--;
            else EXPECT(result, -FI_EBUSY);
            if (!all[0]) continue;
            send_now(me, self, "x", 1, 1);
            receive_now(me, self, &(char){0}, 1, 1);
        }
        fi_freeinfo(me->info), free(me);
    }
}
