/* The C side of c_peer.rs. Usage: peer PORT KEY, which name the Rust endpoint and its region. */
#include <arpa/inet.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>

enum { LEN = 1 << 20 };

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))
#define MUST(call) CHECK((call) == 0)

static struct fid_cq *cq;
static unsigned char buffer[LEN], region[LEN];

static void finish(long posted) {
    struct fi_cq_entry entry;
    MUST(posted);
    CHECK(fi_cq_sread(cq, &entry, 1, NULL, -1) == 1);
}

static void fill(unsigned char *bytes, int step) {
    for (int index = 0; index < LEN; index++) bytes[index] = index * step % 251;
}

static void verify(const unsigned char *bytes, int step) {
    for (int index = 0; index < LEN; index++) CHECK(bytes[index] == index * step % 251);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_TAGGED | FI_RMA | FI_ATOMIC;
    hints->ep_attr->type = FI_EP_RDM;
    MUST(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, hints, &info));

    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_ep *ep;
    struct fid_mr *mr;
    MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
    MUST(fi_domain(fabric, info, &domain, NULL));
    MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_UNSPEC}, &cq, NULL));
    MUST(fi_endpoint(domain, info, &ep, NULL));
    MUST(fi_ep_bind(ep, &av->fid, 0));
    MUST(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    MUST(fi_enable(ep));
    fill(region, 4);
    MUST(fi_mr_reg(domain, region, LEN, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 77, 0, &mr, NULL));

    struct sockaddr_in name = {AF_INET, htons(atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    uint64_t their_key = strtoull(arguments[2], NULL, 10), own_key = fi_mr_key(mr);
    fi_addr_t rust;
    CHECK(fi_av_insert(av, &name, 1, &rust, 0, NULL) == 1);

    finish(fi_tsend(ep, &own_key, sizeof own_key, NULL, rust, 1, NULL));
    finish(fi_read(ep, buffer, LEN, NULL, rust, 0, their_key, NULL));
    verify(buffer, 1);
    fill(buffer, 3);
    finish(fi_write(ep, buffer, LEN, NULL, rust, 0, their_key, NULL));
    fill(buffer, 2);
    finish(fi_tsend(ep, buffer, LEN, NULL, rust, 2, NULL));
    finish(fi_trecv(ep, buffer, LEN, NULL, FI_ADDR_UNSPEC, 3, 0, NULL));
    verify(buffer, 6);
    verify(region, 5);

    MUST(fi_close(&ep->fid));
    puts("ok");
}
