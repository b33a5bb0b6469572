#include "harness.h"
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

const char *paths;
double patience = 60;

static struct { const char *name; void (*run)(void); } scenarios[512];
static size_t scenario_count;

void add_scenario(const char *name, void (*run)(void)) {
    CHECK(scenario_count < COUNT(scenarios));
    scenarios[scenario_count].name = name;
    scenarios[scenario_count++].run = run;
}

void fail(const char *file, int line, const char *what, long got, long wanted) {
    fprintf(stderr, "%s:%d: [%d] %s is %ld, not %ld\n", file, line, getpid(), what, got, wanted);
    _exit(1);
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int scaled(int repeats) {
    const char *divisor = getenv("RIPSTOP_TEST_DIVISOR");
    return divisor ? (repeats + atoi(divisor) - 1) / atoi(divisor) : repeats;
}

void pause_ms(int milliseconds) { poll(NULL, 0, milliseconds); }

void progress_only_in_calls(void) { setenv("RIPSTOP_PROGRESS", "manual", 1); }

struct fi_info *hints_for(struct setup setup) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV | setup.more_caps;
    hints->ep_attr->type = setup.type ? setup.type : FI_EP_RDM;
    if (setup.type == FI_EP_MSG) hints->caps &= ~FI_DIRECTED_RECV;
    if (setup.shared_receives) hints->caps &= ~(FI_DIRECTED_RECV | FI_MULTI_RECV), hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    if (setup.stock) hints->caps &= ~(FI_ATOMIC | (setup.type == FI_EP_MSG ? FI_TAGGED | FI_MULTI_RECV : 0));
    hints->tx_attr->op_flags = hints->rx_attr->op_flags = setup.selective ? 0 : FI_COMPLETION;
    hints->domain_attr->threading = setup.threading ? setup.threading : FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = setup.progress;
    hints->domain_attr->mr_mode = setup.mr_mode | setup.offered_modes;
    hints->tx_attr->msg_order = setup.order;
    hints->addr_format = setup.plain_names ? FI_SOCKADDR_IN : FI_FORMAT_UNSPEC;
    hints->fabric_attr->prov_name = strdup(setup.provider ? setup.provider : "ripstop");
    if (setup.key) {
        hints->ep_attr->auth_key = (uint8_t *)strdup(setup.key);
        hints->ep_attr->auth_key_size = strlen(setup.key);
    }
    return hints;
}

static struct fid_ep *open_endpoint(struct node *node, struct fi_info *info, char *name, uint64_t selective) {
    struct fid_ep *ep;
    MUST(fi_endpoint(node->domain, info, &ep, NULL));
    MUST(fi_ep_bind(ep, node->eq ? &node->eq->fid : &node->av->fid, 0));
    if (node->srx) MUST(fi_ep_bind(ep, &node->srx->fid, 0));
    MUST(fi_ep_bind(ep, &node->cq->fid, FI_TRANSMIT | FI_RECV | selective));
    if (node->local) MUST(fi_ep_bind(ep, &node->local->fid, FI_SEND | FI_READ | FI_WRITE));
    if (node->remote) MUST(fi_ep_bind(ep, &node->remote->fid, FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE));
    MUST(fi_enable(ep));
    memset(name, 0, FI_NAME_MAX);
    MUST(fi_getname(&ep->fid, name, &(size_t){FI_NAME_MAX}));
    return ep;
}

struct fid_ep *add_endpoint(struct node *node, char *name) { return open_endpoint(node, node->info, name, 0); }

struct fid_ep *endpoint_for(struct node *node, struct fi_info *info) { return open_endpoint(node, info, (char[FI_NAME_MAX]){0}, 0); }

struct node *as_node(struct node *node, struct fid_ep *ep) {
    static struct node copy;
    copy = *node, copy.ep = ep;
    MUST(fi_getname(&ep->fid, copy.name, &(size_t){FI_NAME_MAX}));
    return &copy;
}

#define CHOSEN(function) (node->stock ? (typeof(&function))dlsym(node->stock, #function) : function)

struct node *open_node(struct setup setup) {
    struct node *node = calloc(1, sizeof *node);
    /* So that the scenarios of RMA can be played with adapters doing it. */
    if (getenv("RIPSTOP_TEST_OFFLOAD") && !setup.mr_mode) setup.mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    struct fi_info *hints = hints_for(setup);
    char port[16];
    sprintf(port, "%d", setup.port);
    if (setup.stock) CHECK(node->stock = dlopen(getenv("RIPSTOP_TEST_STOCK"), RTLD_NOW | RTLD_DEEPBIND));
    if (setup.anywhere) MUST(CHOSEN(fi_getinfo)(FI_VERSION(1, 17), NULL, NULL, 0, hints, &node->info));
    else MUST(CHOSEN(fi_getinfo)(FI_VERSION(1, 17), setup.host ? setup.host : "127.0.0.1", port, FI_SOURCE, hints, &node->info));
    fi_freeinfo(hints);
    /* The library needs no mode, and follows those that a program insists on. */
    node->info->domain_attr->mr_mode |= setup.mr_mode;
    MUST(CHOSEN(fi_fabric)(node->info->fabric_attr, &node->fabric, NULL));
    MUST(fi_domain(node->fabric, node->info, &node->domain, NULL));
    MUST(fi_av_open(node->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &node->av, NULL));
    struct fi_cq_attr cq = {.format = FI_CQ_FORMAT_TAGGED, .size = 4, .wait_obj = setup.wait};
    MUST(fi_cq_open(node->domain, &cq, &node->cq, NULL));
    if (setup.counters) {
        MUST(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &node->local, NULL));
        MUST(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &node->remote, NULL));
    }
    if (setup.shared_receives) MUST(fi_srx_context(node->domain, node->info->rx_attr, &node->srx, NULL));
    if (setup.type == FI_EP_MSG) MUST(fi_eq_open(node->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &node->eq, NULL));
    else node->ep = open_endpoint(node, node->info, node->name, setup.selective ? FI_SELECTIVE_COMPLETION : 0);
    return node;
}

struct node *listening_node(struct setup setup) {
    struct node *node = open_node(setup);
    MUST(fi_passive_ep(node->fabric, node->info, &node->pep, NULL));
    MUST(fi_pep_bind(node->pep, &node->eq->fid, 0));
    MUST(fi_listen(node->pep));
    MUST(fi_getname(&node->pep->fid, node->name, &(size_t){FI_NAME_MAX}));
    return node;
}

struct event next_event(struct node *node) {
    struct event event = {0};
    uint64_t words[(sizeof(struct fi_eq_cm_entry) + sizeof event.data) / 8];
    struct fi_eq_cm_entry *entry = (void *)words;
    long length = fi_eq_sread(node->eq, &event.kind, entry, sizeof words, patience * 1000, 0);
    if (length == -FI_EAVAIL) {
        event.error = (struct fi_eq_err_entry){.err_data = event.data, .err_data_size = sizeof event.data};
        return EXPECT(fi_eq_readerr(node->eq, &event.error, 0), sizeof event.error), event;
    }
    CHECK(length >= (long)sizeof *entry);
    event.fid = entry->fid, event.info = entry->info, event.length = length - sizeof *entry;
    return memcpy(event.data, entry->data, event.length), event;
}

void close_node(struct node *node) {
    void *all[] = {node->ep, node->pep, node->srx, node->eq, node->local, node->remote, node->cq, node->av, node->domain, node->fabric};
    for (size_t i = 0; i < COUNT(all); i++)
        if (all[i]) MUST(fi_close(all[i]));
    CHOSEN(fi_freeinfo)(node->info);
    free(node);
}

fi_addr_t insert(struct node *node, const void *name) {
    fi_addr_t addr;
    EXPECT(fi_av_insert(node->av, name, 1, &addr, 0, NULL), 1);
    return addr;
}

int port_of(const void *name) { return ntohs(((const struct sockaddr_in *)name)->sin_port); }

void swap_names(struct node *me, struct peer *peer) {
    put(peer, me->name, sizeof me->name);
    get(NULL, peer, peer->name, sizeof peer->name);
    peer->addr = insert(me, peer->name);
}

struct peer start(struct node *me, body *run, struct setup setup) {
    static int started;
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    struct peer peer = {.pid = fork(), .channel = ends[0]};
    CHECK(peer.pid >= 0);
    started++;
    if (peer.pid) {
        close(ends[1]);
        if (me) swap_names(me, &peer);
        if (me && !setup.cold) warm(me, &peer);
        return peer;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(ends[0]);
    if (!strcmp(paths, "mixed") && started % 2) setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    peer = (struct peer){.pid = getppid(), .channel = ends[1]};
    struct node *own = me ? open_node(setup) : NULL;
    if (own) swap_names(own, &peer);
    if (own && !setup.cold) warm(own, &peer);
    run(own, &peer);
    if (own) close_node(own);
    exit(0);
}

void finish(struct node *me, struct peer *peer) {
    int status;
    UNTIL(me, waitpid(peer->pid, &status, WNOHANG) == peer->pid);
    EXPECT(status, 0);
    close(peer->channel);
}

void kill_peer(struct peer *peer) {
    int status;
    MUST(kill(peer->pid, SIGKILL));
    EXPECT(waitpid(peer->pid, &status, 0), peer->pid);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    close(peer->channel);
}

void stop_peer(struct peer *peer) {
    int status;
    MUST(kill(peer->pid, SIGSTOP));
    EXPECT(waitpid(peer->pid, &status, WUNTRACED), peer->pid);
    CHECK(WIFSTOPPED(status));
}

void resume_peer(struct peer *peer) { MUST(kill(peer->pid, SIGCONT)); }

void put(struct peer *peer, const void *bytes, size_t length) { EXPECT(write(peer->channel, bytes, length), length); }

bool has_spoken(struct peer *peer) { return poll(&(struct pollfd){peer->channel, POLLIN, 0}, 1, 0) > 0; }

void get(struct node *me, struct peer *peer, void *bytes, size_t length) {
    if (me) UNTIL(me, has_spoken(peer));
    long got;
    while ((got = recv(peer->channel, bytes, length, MSG_WAITALL)) < 0 && errno == EINTR) {}
    EXPECT(got, length);
}

void tell(struct peer *peer) { put(peer, "", 1); }

void hear(struct node *me, struct peer *peer) { get(me, peer, &(char){0}, 1); }

void greet(struct node *me, struct peer *peer) {
    enum { TAG = 0x9eee7 };
    static char bytes[32 * KIB];
    for (int round = 0; round < 48; round++) {
        if ((getpid() < peer->pid) == round % 2) send_now(me, peer->addr, bytes, sizeof bytes, TAG);
        else receive_now(me, peer->addr, bytes, sizeof bytes, TAG);
    }
    tell(peer);
    hear(me, peer);
}

static void record(struct node *node, const struct fi_cq_err_entry *entry, fi_addr_t source) {
    struct op *op = entry->op_context ? entry->op_context : &node->anonymous;
    op->entry = *entry;
    op->source = source;
    if (node->watcher) node->watcher(entry);
    /* A message in a multi-receive buffer has a place, and is not the buffer's ending. Stock gives every receive a place. */
    if (entry->buf && !node->stock && !(entry->flags & FI_MULTI_RECV)) op->parts++, EXPECT(op->endings, 0);
    else if (++op->endings > 1) CHECK(op == &node->anonymous);
}

int pump(struct node *node) {
    if (!node) return pause_ms(1), 0;
    struct fi_cq_tagged_entry entries[16];
    fi_addr_t sources[COUNT(entries)];
    struct fi_cq_err_entry whole = {0};
    long count = fi_cq_readfrom(node->cq, entries, COUNT(entries), sources);
    if (count == -FI_EAGAIN) return 0;
    if (count == -FI_EAVAIL) {
        EXPECT(fi_cq_readerr(node->cq, &whole, 0), 1);
        CHECK(whole.err > 0);
        return record(node, &whole, FI_ADDR_NOTAVAIL), 1;
    }
    CHECK(count > 0);
    for (long i = 0; i < count; i++) record(node, memcpy(&whole, &entries[i], sizeof *entries), sources[i]);
    return count;
}

void pump_ms(struct node *node, int milliseconds) {
    for (double end = now() + milliseconds / 1e3; now() < end;) pump(node);
}

int await(struct node *node, struct op *op) {
    UNTIL(node, op->endings);
    return op->entry.err;
}

void cancel(struct node *node, struct op *op) {
    MUST(fi_cancel(&node->ep->fid, op));
    EXPECT(await(node, op), FI_ECANCELED);
}

void send_now(struct node *me, fi_addr_t to, const void *bytes, size_t length, uint64_t tag) {
    struct op op = {0};
    struct fi_msg_tagged message = {&(struct iovec){(void *)bytes, length}, NULL, 1, to, tag, 0, &op, 0};
    POST(me, fi_tsendmsg(me->ep, &message, FI_COMPLETION));
    MUST(await(me, &op));
}

size_t receive_now(struct node *me, fi_addr_t from, void *bytes, size_t length, uint64_t tag) {
    struct op op = {0};
    struct fi_msg_tagged message = {&(struct iovec){bytes, length}, NULL, 1, from, tag, 0, &op, 0};
    POST(me, fi_trecvmsg(me->ep, &message, FI_COMPLETION));
    MUST(await(me, &op));
    return op.entry.len;
}

void *pages(size_t length) {
    void *start = mmap(NULL, length ? length : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

/* Never zero, and different at offsets that differ by any power of two. */
static unsigned char pattern(size_t offset, unsigned seed) { return 1 + (offset + seed * 7) % 251; }

void *patterned(size_t length, unsigned seed) {
    unsigned char *bytes = pages(length);
    size_t done = 0;
    for (; done < length && done < 251; done++) bytes[done] = pattern(done, seed);
    for (; done < length; done *= 2) memcpy(bytes + done, bytes, done < length - done ? done : length - done);
    return bytes;
}

bool has_pattern(const void *start, size_t length, unsigned seed) {
    const unsigned char *bytes = start;
    for (size_t i = 0; i < length && i < 251; i++)
        if (bytes[i] != pattern(i, seed)) return false;
    return length <= 251 || !memcmp(bytes, bytes + 251, length - 251);
}

bool is_all(const void *start, size_t length, unsigned char value) {
    const unsigned char *bytes = start;
    return !length || (bytes[0] == value && !memcmp(bytes, bytes + 1, length - 1));
}

struct fid_mr *expose(struct node *node, void *bytes, size_t length, uint64_t access, struct window *window) {
    static uint64_t next_key = 100;
    struct fid_mr *mr;
    MUST(fi_mr_reg(node->domain, bytes, length, access, 0, next_key++, 0, &mr, NULL));
    bool virtual = node->info->domain_attr->mr_mode & (FI_MR_VIRT_ADDR | FI_MR_BASIC);
    *window = (struct window){virtual ? (uintptr_t)bytes : 0, fi_mr_key(mr)};
    return mr;
}

void idle(struct node *me, struct peer *parent) { hear(me, parent); }

void echo(struct node *me, struct peer *parent) {
    char *bytes = pages(4 * MIB);
    for (;;) {
        struct op op = {0};
        MUST(fi_trecv(me->ep, bytes, 4 * MIB, NULL, FI_ADDR_UNSPEC, ECHO_TAG, 0, &op));
        UNTIL(me, op.endings || has_spoken(parent));
        if (!op.endings) return cancel(me, &op), hear(NULL, parent);
        MUST(op.entry.err);
        send_now(me, parent->addr, bytes, op.entry.len, ECHO_TAG);
    }
}

void check_echo(struct node *me, struct peer *peer, size_t length) {
    static unsigned seed;
    void *out = patterned(length, ++seed), *in = pages(length);
    send_now(me, peer->addr, out, length, ECHO_TAG);
    EXPECT(receive_now(me, peer->addr, in, length, ECHO_TAG), length);
    CHECK(has_pattern(in, length, seed));
    munmap(out, length), munmap(in, length);
}

void lender(struct node *me, struct peer *parent) {
    struct window window;
    struct fid_mr *mr = expose(me, patterned(LENT, 1), LENT, FI_REMOTE_READ | FI_REMOTE_WRITE, &window);
    put(parent, &window, sizeof window);
    echo(me, parent);
    MUST(fi_close(&mr->fid));
}

struct window borrow(struct node *me, struct peer *peer) {
    struct window window;
    get(me, peer, &window, sizeof window);
    return window;
}

void shell(const char *command) { MUST(system(command)); }

void leave_the_host(void) {
    MUST(unshare(CLONE_NEWNET));
    unsetenv("FI_TCP_IFACE");
    shell("ip link set lo up");
}

void await_carriers(void) { shell("while ip link show up | grep -qE 'NO-CARRIER|state DOWN'; do sleep 0.1; done"); }

void drop_privileges(void) {
    enum { NOBODY = 65534 };
    /* It may be in a directory that only root can enter. */
    if (getenv("RIPSTOP_BRIDGE_LIBRARY")) CHECK(dlopen(getenv("RIPSTOP_BRIDGE_LIBRARY"), RTLD_NOW | RTLD_DEEPBIND));
    CHECK(!setgid(NOBODY) && !setuid(NOBODY));
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void limit_descriptors(size_t most) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = most < limit.rlim_max ? most : limit.rlim_max;
    MUST(setrlimit(RLIMIT_NOFILE, &limit));
}

static bool is_running(const char *stat_path) {
    char state = 'S';
    FILE *file = fopen(stat_path, "r");
    if (!file) return false;
    int id = 0, fields = fscanf(file, "%d (%*[^)]) %c", &id, &state);
    fclose(file);
    return fields == 2 && id != gettid() && state != 'S';
}

/* A thread reserves 64 MiB for `malloc` as it starts, which would put the process far over a limit reckoned before that. */
static void await_thread_starts(void) {
    glob_t threads;
    double limit = now() + patience;
    MUST(glob("/proc/self/task/*/stat", 0, NULL, &threads));
    for (size_t i = 0; i < threads.gl_pathc; i++)
        while (is_running(threads.gl_pathv[i])) CHECK(now() < limit), sched_yield();
    globfree(&threads);
}

void limit_growth(size_t bytes) {
    struct rlimit limit;
    MUST(getrlimit(RLIMIT_AS, &limit));
    limit.rlim_cur = limit.rlim_max;
    if (bytes != SIZE_MAX) {
        size_t pages_now = 0;
        await_thread_starts();
        FILE *file = fopen("/proc/self/statm", "r");
        CHECK(fscanf(file, "%zu", &pages_now) == 1 && !fclose(file));
        limit.rlim_cur = pages_now * getpagesize() + bytes;
    }
    MUST(setrlimit(RLIMIT_AS, &limit));
}

int open_descriptors(void) {
    DIR *directory = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

size_t heap_in_use(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

int main(int argc, char **argv) {
    for (size_t i = 0; i < scenario_count; i++) {
        if (argc == 1) puts(scenarios[i].name);
        if (argc != 3 || strcmp(argv[1], scenarios[i].name)) continue;
        paths = argv[2];
        if (getenv("RIPSTOP_TEST_PATIENCE")) patience = atof(getenv("RIPSTOP_TEST_PATIENCE"));
        setenv("RIPSTOP_TRANSPORTS", strcmp(paths, "mixed") ? paths : "shm,tcp", 1);
        setenv("FI_TCP_IFACE", "lo", 1);
        watch_the_carrier();
        scenarios[i].run();
        return 0;
    }
    return argc != 1;
}
