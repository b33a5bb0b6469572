/* A vendor's libfabric that accepts every send and makes none. All else is that of the library at VENDOR. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fi_endpoint.h>

#define REAL(function) ((typeof(&function))dlsym(dlopen(VENDOR, RTLD_NOW | RTLD_DEEPBIND), #function))

/* Gives an object a copy of its table with one slot replaced, and leaves the real table in `real`. */
#define REPLACE(table, real, slot, replacement) ({ \
        static typeof(*table) copy; \
        real = table, copy = *real, copy.slot = replacement, table = &copy; \
    })

static struct fi_ops_fabric *fabric_ops;
static struct fi_ops_domain *domain_ops;
static struct fi_ops_msg *msg_ops;

static ssize_t drop(struct fid_ep *ep, const void *bytes, size_t length, void *descriptor, fi_addr_t to, void *context) {
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    int error = domain_ops->endpoint(domain, info, ep, context);
    if (!error) REPLACE((*ep)->msg, msg_ops, send, drop);
    return error;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    int error = fabric_ops->domain(fabric, info, domain, context);
    if (!error) REPLACE((*domain)->ops, domain_ops, endpoint, open_endpoint);
    return error;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    int error = REAL(fi_fabric)(attr, fabric, context);
    if (!error) REPLACE((*fabric)->ops, fabric_ops, domain, open_domain);
    return error;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **list) {
    return REAL(fi_getinfo)(version, node, service, flags, hints, list);
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }

void fi_freeinfo(struct fi_info *list) { REAL(fi_freeinfo)(list); }
