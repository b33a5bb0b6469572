/* Telling that verbs or the bridge carried a scenario's data. A link whose carrier does nothing relays it all over
 * its control socket, and would pass every other check. */
#include "harness.h"
#include <linux/tcp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* What the scenario's processes tell the one that judges it. */
static struct {
    _Atomic long warming;
    bool excused;
} *notes;

static bool has_carrier(void) { return !strcmp(paths, "bridge") || !strcmp(paths, "verbs"); }

void may_be_relayed(const char *why) {
    if (has_carrier()) notes->excused = true, fprintf(stderr, "its path is not checked, since %s\n", why);
}

struct traffic { long sent, both_ways; };

/* The kernel's count for the sockets that either endpoint has accepted. */
static struct traffic on_control_sockets(const char *ours, const char *theirs) {
    struct traffic sum = {0};
    for (int fd = 0; fd < 1024; fd++) {
        struct sockaddr_in6 near, far;
        struct tcp_info info;
        if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info})) continue;
        if (getpeername(fd, (void *)&far, &(socklen_t){sizeof far})) continue;
        MUST(getsockname(fd, (void *)&near, &(socklen_t){sizeof near}));
        int near_port = port_of(&near), far_port = port_of(&far), ports[] = {port_of(ours), port_of(theirs)};
        if (near_port != ports[0] && near_port != ports[1] && far_port != ports[0] && far_port != ports[1]) continue;
        sum.sent += info.tcpi_bytes_sent, sum.both_ways += info.tcpi_bytes_sent + info.tcpi_bytes_received;
    }
    return sum;
}

/* Until its 64th packet a link may relay a burst, and psm2 is not tried. */
enum { WARM_TAG = 0x3a43c0de, ROUNDS_MIN = 64, QUIET_ROUNDS = 8 };

/* One end of a link. Its node is NULL if it is another process's. */
struct end { struct node *node; fi_addr_t to_other; const char *name; };

/* Does this process's part in passing a message, and returns its length. */
static size_t pass(struct end from, struct end to, size_t length) {
    struct op sent = {.endings = !from.node}, received = {.endings = !to.node};
    struct fi_msg_tagged message = {&(struct iovec){&(char){0}, 1}, NULL, 1, FI_ADDR_UNSPEC, WARM_TAG, 0, &received, 0};
    if (to.node) MUST(fi_trecvmsg(to.node->srx ?: to.node->ep, &message, FI_COMPLETION));
    message = (struct fi_msg_tagged){&(struct iovec){"", length}, NULL, 1, from.to_other, WARM_TAG, 0, &sent, 0};
    if (from.node) POST(from.node, fi_tsendmsg(from.node->ep, &message, FI_COMPLETION));
    for (double limit = now() + patience; !sent.endings || !received.endings; CHECK(now() < limit)) {
        int entries = (from.node ? pump(from.node) : 0) + (to.node ? pump(to.node) : 0);
        /* On a busy machine, two processes that only poll take a time slice for each message. */
        if (!entries) usleep(20);
    }
    CHECK(!sent.entry.err && !received.entry.err);
    return received.entry.len;
}

/* Makes round trips until several in a row have left the control socket alone. */
static void lead(struct end one, struct end other) {
    double limit = now() + patience;
    for (long rounds = 0, before = 0, after = 0; rounds < ROUNDS_MIN || after != before; rounds += QUIET_ROUNDS) {
        if (now() > limit) fail(__FILE__, __LINE__, "waiting for the carrier to take the link", 0, 1);
        for (int i = 0; i < QUIET_ROUNDS; i++) pass(one, other, 0), pass(other, one, 0);
        before = after, after = on_control_sockets(one.name, other.name).both_ways;
        CHECK(after);
    }
}

static void clear_counters(struct node *node) {
    if (node->local) MUST(fi_cntr_set(node->local, 0)), MUST(fi_cntr_set(node->remote, 0));
}

void warm(struct node *me, struct peer *peer) {
    if (!has_carrier()) return;
    struct end ours = {me, peer->addr, me->name}, theirs = {NULL, 0, peer->name};
    long before = on_control_sockets(me->name, peer->name).sent;
    bool leads = getpid() < peer->pid;
    if (leads) lead(ours, theirs), pass(ours, theirs, 1);
    else while (!pass(theirs, ours, 0)) pass(ours, theirs, 0);
    notes->warming += on_control_sockets(me->name, peer->name).sent - before;
    clear_counters(me);
    /* Neither goes on while the other is still making progress. */
    if (leads) hear(me, peer), tell(peer);
    else tell(peer), hear(NULL, peer);
}

void warm_to(struct node *me, struct peer *peer, const char *name) {
    if (!has_carrier()) return;
    struct peer other = *peer;
    other.addr = insert(me, memcpy(other.name, name, FI_NAME_MAX));
    warm(me, &other);
}

void warm_between(struct node *one, fi_addr_t to_other, struct node *other, fi_addr_t to_one) {
    if (!has_carrier()) return;
    long before = on_control_sockets(one->name, other->name).sent;
    lead((struct end){one, to_other, one->name}, (struct end){other, to_one, other->name});
    notes->warming += on_control_sockets(one->name, other->name).sent - before;
    clear_counters(one), clear_counters(other);
}

static long field(const char *line, const char *name) {
    CHECK(strstr(line, name));
    return atol(strstr(line, name) + strlen(name));
}

/* Passes on all that the scenario prints but its summaries, and returns the exit status that it has earned. */
static int judge(pid_t scenario, FILE *output) {
    long sent = 0, requests = 0, relayed = 0;
    char line[4096], summary[32];
    sprintf(summary, "ripstop: %s peers=", paths);
    int status;
    while (fgets(line, sizeof line, output)) {
        if (strstr(line, summary)) sent += field(line, " sent="), requests += field(line, " requests="), relayed += field(line, " relayed=");
        else if (!strstr(line, "ripstop: nothing went through")) fputs(line, stderr);
    }
    EXPECT(waitpid(scenario, &status, 0), scenario);
    if (WIFSIGNALED(status)) fprintf(stderr, "the scenario ended with: %s\n", strsignal(WTERMSIG(status)));
    fprintf(stderr, "%s: sent=%ld requests=%ld relayed=%ld warming=%ld\n", paths, sent, requests, relayed, notes->warming);
    if (status || notes->excused) return !!status;
    /* `relayed` counts headings too, so without a carrier it is more than all that was sent. */
    if (requests && relayed - notes->warming < sent / 2) return 0;
    return fputs("its data was not carried\n", stderr), 1;
}

void watch_the_carrier(void) {
    if (!has_carrier()) return;
    int ends[2];
    notes = mmap(NULL, sizeof *notes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(notes != MAP_FAILED && !pipe(ends));
    pid_t scenario = fork();
    CHECK(scenario >= 0);
    if (scenario) close(ends[1]), exit(judge(scenario, fdopen(ends[0], "r")));
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], 2), close(ends[0]), close(ends[1]);
    setenv("RIPSTOP_SUMMARY", "1", 1);
}
