/* A job that hangs: its two endpoints each wait for what the other never does.
 *
 * Usage: hung MANNER. It prints the two ports once it is stuck, and then:
 *   spins     polls for ever;             blocks  sleeps in fi_cq_sread;
 *   computes  never calls again;          locked  spins under FI_THREAD_SAFE;
 *   starves   has no descriptor left;     works   passes checked messages as fast as it can;
 *   floods    posts RMA and more sends than it has credit for, and never calls again;
 *   stalls    sends more than the receive budget holds, and polls for ever;
 *   forks     does it all again in a child, which prints instead. */
#include <arpa/inet.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define MUST(call) do { if (call) fprintf(stderr, "line %d: %s\n", __LINE__, #call), exit(1); } while (0)

static struct fid_cq *cq;
static struct fid_ep *ep[2];
/* The third is of nobody. */
static struct sockaddr_in names[3];
static char large[1 << 20], small[100];

static void await(int count) {
    for (struct fi_cq_err_entry entry = {0}; count > 0;) {
        ssize_t read = fi_cq_read(cq, &entry, 1);
        count -= read == 1 || (read == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) == 1);
    }
}

static void get_stuck(enum fi_threading threading) {
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    hints->caps = FI_TAGGED | FI_RMA | FI_DIRECTED_RECV, hints->domain_attr->threading = threading;
    MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    MUST(fi_fabric(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL));
    MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    MUST(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_UNSPEC}, &cq, NULL));
    for (int i = 0; i < 2; i++) {
        MUST(fi_endpoint(domain, info, &ep[i], NULL) || fi_ep_bind(ep[i], &av->fid, 0));
        MUST(fi_ep_bind(ep[i], &cq->fid, FI_TRANSMIT | FI_RECV) || fi_enable(ep[i]));
        MUST(fi_getname(&ep[i]->fid, &names[i], &(size_t){sizeof *names}));
    }
    /* A port that is held and takes no connection. */
    int holder = socket(AF_INET, SOCK_STREAM, 0);
    names[2] = names[0], names[2].sin_port = 0;
    MUST(bind(holder, (void *)&names[2], sizeof *names));
    MUST(getsockname(holder, (void *)&names[2], &(socklen_t){sizeof *names}));
    MUST(fi_av_insert(av, names, 3, NULL, 0, NULL) != 3);

    MUST(fi_trecv(ep[0], small, sizeof small, NULL, 1, 0x2a, 0xff00, NULL));
    MUST(fi_tsend(ep[0], large, sizeof large, NULL, 1, 7, NULL));
    MUST(fi_tsenddata(ep[0], small, 5, NULL, 77, 1, 9, NULL));
    MUST(fi_tsend(ep[0], small, 1, NULL, 2, 0, NULL));
    /* Once this has arrived, so has all before it. */
    MUST(fi_trecv(ep[1], NULL, 0, NULL, 0, 1, 0, NULL) || fi_tsend(ep[0], NULL, 0, NULL, 1, 1, NULL));
    await(4);
}

int main(int argc, char **argv) {
    MUST(argc != 2);
    alarm(400);
    get_stuck(strcmp(argv[1], "locked") ? FI_THREAD_DOMAIN : FI_THREAD_SAFE);
    if (!strcmp(argv[1], "forks")) {
        if (fork()) pause();
        alarm(400);
        get_stuck(FI_THREAD_DOMAIN);
    }
    if (!strcmp(argv[1], "floods")) {
        MUST(fi_read(ep[0], small, 10, NULL, 1, 0, 0, NULL) || fi_write(ep[0], small, 20, NULL, 1, 0, 0, NULL));
        for (int i = 0; i < 2000; i++) MUST(fi_tsend(ep[0], large, sizeof large, NULL, 1, 3, NULL));
    }
    for (int i = 0; i < 2000 && !strcmp(argv[1], "stalls"); i++) MUST(fi_tsend(ep[0], large, 4096, NULL, 1, 3, NULL));
    if (!strcmp(argv[1], "starves")) MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}));
    printf("%d %d %d\n", getpid(), ntohs(names[0].sin_port), ntohs(names[1].sin_port)), fflush(stdout);

    if (!strcmp(argv[1], "blocks")) fi_cq_sread(cq, &(struct fi_cq_entry){0}, 1, NULL, -1);
    if (!strcmp(argv[1], "spins") || !strcmp(argv[1], "locked")) await(1);
    if (!strcmp(argv[1], "stalls")) await(2001);
    for (long sent = 0, received; !strcmp(argv[1], "works"); sent++) {
        MUST(fi_trecv(ep[1], &received, sizeof received, NULL, 0, 1, 0, NULL));
        MUST(fi_tsend(ep[0], &sent, sizeof sent, NULL, 1, 1, NULL));
        await(2);
        MUST(received != sent);
    }
    pause();
}
