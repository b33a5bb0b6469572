/* Scenarios that use the library as any C program does, with real processes.
 *
 * Usage: scenarios NAME PATHS, where PATHS is shm, tcp, verbs, bridge or mixed. Under "mixed" the first process has both
 * transports, and its peers take turns to have only tcp and both. */
#pragma once
#define _GNU_SOURCE
#include <netinet/in.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* No path sends a LARGE message before its receiver asks for it. */
enum { KIB = 1024, MIB = 1024 * KIB, LARGE = 2 * MIB };
/* Newer than the headers. */
#define FI_FIREWALL_ADDR (1ULL << 42)
#define FI_EFIREWALLADDR 271
#define FI_OPT_FIREWALL_ADDR 20
/* The values of prov_errno. */
enum { NEVER_LEFT = 1, OUTCOME_UNKNOWN = 2 };
/* The address of the verbs device, in the guest that has one. */
#define DEVICE_HOST "192.0.2.1"
#define COUNT(array) (sizeof(array) / sizeof *(array))

_Noreturn void fail(const char *file, int line, const char *what, long got, long wanted);
static inline void expect(const char *file, int line, const char *what, long got, long wanted) {
    if (got != wanted) fail(file, line, what, got, wanted);
}
#define EXPECT(got, wanted) expect(__FILE__, __LINE__, #got, (long)(got), (long)(wanted))
#define CHECK(condition) EXPECT(!!(condition), 1)
#define MUST(call) EXPECT(call, 0)

/* Polls until the condition holds. The limit only turns a hang into a failure. */
#define UNTIL(node, condition) ({ \
        for (double limit_ = now() + patience; !(condition); pump(node)) \
            if (now() > limit_) fail(__FILE__, __LINE__, "waiting for " #condition, 0, 1); \
    })
/* Posts, making progress for as long as there is no room. */
#define POST(node, call) ({ long rc_; UNTIL(node, (rc_ = (call)) != -FI_EAGAIN); EXPECT(rc_, 0); })

void add_scenario(const char *name, void (*run)(void));
#define SCENARIO(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_scenario(#name, name); } \
    static void name(void)

/* How to open a node. Zero gives what MPI uses, on loopback. */
struct setup {
    const char *provider, *host, *key;
    /* It insists on `mr_mode`, and only offers `offered_modes`. */
    int port, mr_mode, offered_modes;
    uint64_t more_caps, order;
    enum fi_ep_type type;
    enum fi_progress progress;
    enum fi_threading threading;
    enum fi_wait_obj wait;
    /* With `anywhere`, the library chooses the address. With `cold`, `start` makes no link. */
    bool selective, counters, shared_receives, anywhere, cold;
    /* It asks for socket addresses, as Mercury does, and so is public. */
    bool plain_names;
    /* It is opened on the libfabric that RIPSTOP_TEST_STOCK names, and lacks what its tcp provider does. */
    bool stock;
};
#define COLD ((struct setup){.cold = true})

/* An operation's context. Ending twice fails the scenario. */
struct op {
    int endings, parts;
    struct fi_cq_err_entry entry;
    fi_addr_t source;
};

struct node {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep, *srx;
    /* Under FI_EP_MSG there is no endpoint at first, and a listening node has its passive one's name. */
    struct fid_eq *eq;
    struct fid_pep *pep;
    struct fid_cntr *local, *remote;
    /* Entries with no context: how many, and the last. */
    struct op anonymous;
    /* Sees every entry, if set. */
    void (*watcher)(const struct fi_cq_err_entry *);
    char name[FI_NAME_MAX];
    /* The other library, if it is opened on that. */
    void *stock;
};

/* Another process, and the channel to it that does not go through the library. */
struct peer {
    pid_t pid;
    int channel;
    fi_addr_t addr;
    char name[FI_NAME_MAX];
};

/* A peer's region. */
struct window { uint64_t base, key; };

typedef void body(struct node *me, struct peer *parent);

extern const char *paths;
extern double patience;
double now(void);
/* A count of repeats, divided by RIPSTOP_TEST_DIVISOR where endpoints are slow to open. */
int scaled(int repeats);
void pause_ms(int milliseconds);
/* For nodes that are opened from now on, so that a scenario can hold a peer at one step. */
void progress_only_in_calls(void);

struct fi_info *hints_for(struct setup setup);
struct node *open_node(struct setup setup);
/* Another endpoint on the node's domain, address vector and queue. */
struct fid_ep *add_endpoint(struct node *node, char *name);
struct fid_ep *endpoint_for(struct node *node, struct fi_info *info);
/* A copy of the node that has another of its endpoints. It is good until the next call. */
struct node *as_node(struct node *node, struct fid_ep *ep);
struct node *listening_node(struct setup setup);
void close_node(struct node *node);
fi_addr_t insert(struct node *node, const void *name);
int port_of(const void *name);

/* An entry of either sort from an event queue, with its connection data. */
struct event {
    uint32_t kind;
    struct fid *fid;
    struct fi_info *info;
    struct fi_eq_err_entry error;
    size_t length;
    char data[256];
};
struct event next_event(struct node *node);

/* Forks a process that runs `run` and exits. With `me`, it opens a node first, and they swap names and `warm`. */
struct peer start(struct node *me, body *run, struct setup setup);
void swap_names(struct node *me, struct peer *peer);
/* Waits for a peer to succeed, making progress meanwhile if there is a node. */
void finish(struct node *me, struct peer *peer);
/* Each returns once the signal has taken effect. */
void kill_peer(struct peer *peer);
void stop_peer(struct peer *peer);
void resume_peer(struct peer *peer);

void put(struct peer *peer, const void *bytes, size_t length);
/* Makes progress while it waits, unless `me` is NULL. */
void get(struct node *me, struct peer *peer, void *bytes, size_t length);
bool has_spoken(struct peer *peer);
void tell(struct peer *peer);
void hear(struct node *me, struct peer *peer);
/* Both sides call it; afterwards their link is up and has its full credit. */
void greet(struct node *me, struct peer *peer);

/* On verbs and the bridge, a scenario fails if half of what it sends is relayed over TCP, as a link's first packets
 * are. So it must warm its links, send far more than those, or say why it cannot. On other paths these do nothing. */
void watch_the_carrier(void);
/* Both sides call it; afterwards the carrier has their link, and their counters are zero. */
void warm(struct node *me, struct peer *peer);
/* For another endpoint of the peer's, which calls `warm` on `as_node`. */
void warm_to(struct node *me, struct peer *peer, const char *name);
/* For two endpoints of this process, or one twice. Each address is of the other, in its own node's vector. */
void warm_between(struct node *one, fi_addr_t to_other, struct node *other, fi_addr_t to_one);
void may_be_relayed(const char *why);

/* Reads the queue once, and returns how many entries there were. */
int pump(struct node *node);
void pump_ms(struct node *node, int milliseconds);
/* Waits for an ending, and returns its error number. */
int await(struct node *node, struct op *op);
/* For an operation that cannot have ended. */
void cancel(struct node *node, struct op *op);
void send_now(struct node *me, fi_addr_t to, const void *bytes, size_t length, uint64_t tag);
size_t receive_now(struct node *me, fi_addr_t from, void *bytes, size_t length, uint64_t tag);

/* Its own pages, so that `munmap` makes any later touch a crash. */
void *pages(size_t length);
void *patterned(size_t length, unsigned seed);
bool has_pattern(const void *bytes, size_t length, unsigned seed);
bool is_all(const void *bytes, size_t length, unsigned char value);
struct fid_mr *expose(struct node *node, void *bytes, size_t length, uint64_t access, struct window *window);

/* Bodies that many scenarios use. Each ends when the parent tells it to. */
body idle;   /* makes progress */
body echo;   /* returns each ECHO_TAG message */
body lender; /* exposes LENT bytes of pattern 1 and sends the window */
enum { ECHO_TAG = 0xec0, LENT = 64 * MIB };
void check_echo(struct node *me, struct peer *peer, size_t length);
struct window borrow(struct node *me, struct peer *peer);

void shell(const char *command);
/* Moves to a new network namespace that has only loopback. */
void leave_the_host(void);
void await_carriers(void);
void drop_privileges(void);
/* Sets the soft limit, as far as the hard one allows. */
void limit_descriptors(size_t most);
/* Lets the address space grow by so much more. `SIZE_MAX` takes the limit away. */
void limit_growth(size_t bytes);
int open_descriptors(void);
size_t heap_in_use(void);
