/* Links that outlive their sockets, and those that cannot. Most need root, `ip`, `nft`, `ss` and `tc`. */
#include "harness.h"
#include <arpa/inet.h>
#include <linux/tcp.h>
#include <sched.h>
#include <sys/resource.h>

enum { TAG = 1 };

static void serve_twice(struct node *first, struct peer *parent) {
    char word[8];
    receive_now(first, FI_ADDR_UNSPEC, word, sizeof word, TAG), hear(first, parent);
    MUST(fi_close(&first->ep->fid)), first->ep = NULL;
    struct node *second = open_node((struct setup){.port = port_of(first->name)});
    tell(parent);
    for (int i = 0; i < 3; i++) CHECK(receive_now(second, FI_ADDR_UNSPEC, word, sizeof word, TAG) == 1 && *word == i);
    hear(second, parent), close_node(second);
}

SCENARIO(a_message_that_follows_a_restart_reaches_the_new_endpoint) {
    progress_only_in_calls();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, serve_twice, (struct setup){0});
    struct op sent[3] = {0};
    send_now(me, peer.addr, "", 1, TAG);
    /* With no poll in between, by which the first endpoint's end would be noticed. */
    tell(&peer), hear(NULL, &peer);
    for (int i = 0; i < 3; i++) MUST(fi_tsend(me->ep, &"\0\1\2"[i], 1, NULL, peer.addr, TAG, &sent[i]));
    for (int i = 0; i < 3; i++) MUST(await(me, &sent[i]));
    tell(&peer), finish(me, &peer), close_node(me);
}

static void on_tcp_alone(void) {
    leave_the_host();
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
}

static void reset_all(void) { shell("test -n \"$(ss -tHK state established)\""); }

static void cut(void) { shell("nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; policy drop; }'"); }

static void mend(void) { shell("nft delete table inet cut"); }

SCENARIO(every_kind_of_operation_goes_on_through_resets) {
    on_tcp_alone();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lender, (struct setup){0});
    uint64_t key = borrow(me, &peer).key, one = 1, before, first = 0;
    char *in = pages(LENT / 4), *echoed = pages(LARGE);
    for (unsigned round = 0; round < 10; round++) {
        size_t length = (size_t[]){8, 20 * KIB, 300 * KIB, LARGE}[round % 4];
        struct op sent = {0}, received = {0}, written = {0}, read = {0}, added = {0};
        char *out = patterned(LENT / 4, round + 2);
        /* The last round may have ended before its reset, which would leave nothing to reset now. */
        check_echo(me, &peer, 8);
        /* What is written in an outage is lost with its socket, so it has to be sent again. */
        if (round % 2) cut();
        MUST(fi_trecv(me->ep, echoed, length, NULL, peer.addr, ECHO_TAG, 0, &received));
        MUST(fi_tsend(me->ep, out, length, NULL, peer.addr, ECHO_TAG, &sent));
        MUST(fi_fetch_atomic(me->ep, &one, 1, NULL, &before, NULL, peer.addr, 0, key, FI_UINT64, FI_SUM, &added));
        MUST(fi_write(me->ep, out, LENT / 4, NULL, peer.addr, LENT / 2, key, &written));
        MUST(fi_read(me->ep, in, LENT / 4, NULL, peer.addr, LENT / 2, key, &read));
        for (unsigned polls = 0; polls < round * round; polls++) pump(me);
        reset_all();
        if (round % 2) mend();
        CHECK(!await(me, &sent) && !await(me, &received) && !await(me, &written) && !await(me, &read) && !await(me, &added));
        CHECK(has_pattern(echoed, length, round + 2) && has_pattern(in, LENT / 4, round + 2));
        EXPECT(before, (first = round ? first : before) + round);
        munmap(out, LENT / 4);
    }
    EXPECT(me->anonymous.endings, 0);
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(memory_that_is_given_back_in_an_outage_is_not_sent_again) {
    on_tcp_alone();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, lender, (struct setup){0});
    uint64_t key = borrow(me, &peer).key;
    struct op written = {0}, sent = {0}, read = {0};
    char *doomed = patterned(64 * KIB, 2), *message = patterned(64 * KIB, 3), *in = pages(64 * KIB);
    for (int i = 0; i < 20; i++) check_echo(me, &peer, 100 * KIB);
    cut();
    MUST(fi_write(me->ep, doomed, 64 * KIB, NULL, peer.addr, 0, key, &written));
    MUST(fi_tsend(me->ep, message, 64 * KIB, NULL, peer.addr, ECHO_TAG, &sent));
    MUST(await(me, &sent)), cancel(me, &written);
    munmap(doomed, 64 * KIB), munmap(message, 64 * KIB);
    reset_all(), mend();
    CHECK(receive_now(me, peer.addr, in, 64 * KIB, ECHO_TAG) == 64 * KIB && has_pattern(in, 64 * KIB, 3));
    CHECK(!fi_read(me->ep, in, 64 * KIB, NULL, peer.addr, 0, key, &read) && !await(me, &read));
    CHECK(has_pattern(in, 64 * KIB, 1));
    tell(&peer), finish(me, &peer), close_node(me);
}

static void send_into_the_dark_and_close(struct node *me, struct peer *parent) {
    greet(me, parent), hear(me, parent);
    send_now(me, parent->addr, "last", 5, TAG), tell(parent);
}

SCENARIO(a_closing_endpoint_resumes_to_deliver_what_it_owes) {
    on_tcp_alone();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, send_into_the_dark_and_close, (struct setup){0});
    char in[5];
    greet(me, &peer), cut(), tell(&peer), hear(me, &peer);
    reset_all(), mend();
    CHECK(receive_now(me, peer.addr, in, sizeof in, TAG) == 5 && !strcmp(in, "last"));
    finish(me, &peer), close_node(me);
}

static void miss_a_message(struct node *me, struct peer *parent) {
    char in[8];
    greet(me, parent);
    CHECK(receive_now(me, FI_ADDR_UNSPEC, in, sizeof in, TAG) == 6 && !strcmp(in, "later"));
    CHECK(me->anonymous.endings == 1 && me->anonymous.entry.err == FI_ECONNRESET && me->anonymous.entry.flags & FI_RECV);
}

SCENARIO(both_ends_hear_of_messages_that_were_lost_with_a_link) {
    on_tcp_alone();
    setenv("RIPSTOP_PEER_TIMEOUT", "2", 1);
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, miss_a_message, (struct setup){0});
    greet(me, &peer), cut();
    send_now(me, peer.addr, "lost", 5, TAG);
    CHECK(await(me, &me->anonymous) == FI_ECONNRESET && me->anonymous.entry.flags & FI_SEND);
    mend();
    send_now(me, peer.addr, "later", 6, TAG);
    finish(me, &peer), close_node(me);
}

SCENARIO(a_busy_peer_whose_listen_queue_is_full_is_waited_for) {
    progress_only_in_calls();
    enum { DIALERS = 12 };
    on_tcp_alone();
    shell("echo 4 >/proc/sys/net/core/somaxconn");
    setenv("RIPSTOP_PEER_TIMEOUT", "2", 1);
    struct node *me = open_node((struct setup){0});
    struct peer busy = start(me, idle, (struct setup){0});
    struct op sent[DIALERS] = {0};
    struct fid_ep *endpoints[DIALERS];
    stop_peer(&busy);
    for (int i = 0; i < DIALERS; i++) {
        endpoints[i] = add_endpoint(me, (char[FI_NAME_MAX]){0});
        MUST(fi_tsend(endpoints[i], NULL, 0, NULL, busy.addr, TAG, &sent[i]));
    }
    for (int i = 0; i < 400; i++) pause_ms(10), pump(me);
    resume_peer(&busy);
    for (int i = 0; i < DIALERS; i++) MUST(await(me, &sent[i]));
    for (int i = 0; i < DIALERS; i++) MUST(fi_close(&endpoints[i]->fid));
    tell(&busy), finish(me, &busy), close_node(me);
}

static void ask_and_wait(struct node *me, struct peer *parent) {
    send_now(me, parent->addr, NULL, 0, TAG), tell(parent), hear(NULL, parent);
}

/* Dying with bytes unread sends a reset, just as the network might. */
SCENARIO(a_peer_that_cannot_be_dialled_is_still_found_dead) {
    char rule[200];
    on_tcp_alone();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, ask_and_wait, (struct setup){0});
    struct op watch = {0};
    sprintf(rule, "nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; };"
                  "add rule inet wall in tcp dport %d drop'", port_of(peer.name));
    shell(rule), hear(me, &peer);
    MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, TAG + 1, 0, &watch));
    send_now(me, peer.addr, "unread", 6, TAG), kill_peer(&peer);
    EXPECT(await(me, &watch), FI_ECONNRESET);
    close_node(me);
}

/* The other host has .2 on each network, and takes whatever address is offered first. */
static body *far_body;
static const char *addresses = "198.18.$n.%d/24";

static void raise_networks(int host) {
    char address[40], command[200];
    sprintf(address, addresses, host);
    sprintf(command, "set -e; ip link set lo up; for n in 0 1; do ip addr add %s dev eth$n; ip link set eth$n up; done", address);
    shell(command);
}

static void be_the_other_host(struct node *none, struct peer *parent) {
    (void)none;
    MUST(unshare(CLONE_NEWNET));
    tell(parent), hear(NULL, parent);
    raise_networks(2), await_carriers();
    struct node *me = open_node((struct setup){.anywhere = true});
    swap_names(me, parent), far_body(me, parent), close_node(me);
}

static struct node *two_hosts(struct peer *peer, body *far) {
    char command[200];
    far_body = far, *peer = start(NULL, be_the_other_host, (struct setup){0});
    hear(NULL, peer);
    sprintf(command, "set -e; for n in 0 1; do ip link add eth$n type veth peer name eth$n netns %d; done", peer->pid);
    shell(command), raise_networks(1), tell(peer), await_carriers();
    struct node *me = open_node((struct setup){.anywhere = true});
    return swap_names(me, peer), me;
}

static void cut_first_network(void) {
    shell("nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; }; add rule inet cut in iifname eth0 drop'");
}

static bool has_connection_on(const char *subnet) {
    char command[100];
    return sprintf(command, "test -n \"$(ss -tH state established dst %s)\"", subnet), !system(command);
}

SCENARIO(a_link_moves_to_another_network_and_back) {
    on_tcp_alone();
    struct peer peer;
    struct node *me = two_hosts(&peer, echo);
    check_echo(me, &peer, LARGE);
    CHECK(!has_connection_on("198.18.1.0/24"));
    cut_first_network(), check_echo(me, &peer, LARGE), mend();
    UNTIL(me, (check_echo(me, &peer, 8), pause_ms(100), !has_connection_on("198.18.1.0/24")));
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(a_link_moves_between_networks_that_have_only_ipv6) {
    on_tcp_alone();
    addresses = "fd00:$n::%d/64 nodad";
    struct peer peer;
    struct node *me = two_hosts(&peer, echo);
    check_echo(me, &peer, 8), cut_first_network(), check_echo(me, &peer, LARGE);
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(a_link_stays_off_a_network_that_passes_only_handshakes) {
    on_tcp_alone();
    struct peer peer;
    struct node *me = two_hosts(&peer, echo);
    check_echo(me, &peer, 8);
    shell("nft 'add table inet cut; add counter inet cut dials; add chain inet cut in { type filter hook input priority 0; };"
          "add rule inet cut in iifname eth0 meta length gt 1000 drop;"
          "add rule inet cut in iifname eth0 tcp flags syn,ack / syn,ack counter name dials'");
    check_echo(me, &peer, LARGE);
    for (int i = 0; i < 10; i++) check_echo(me, &peer, 8), pause_ms(100);
    shell("nft list counter inet cut dials | grep -q 'packets 0 '");
    tell(&peer), finish(me, &peer), close_node(me);
}

/* As while a firewall is reloaded. Its refusal of a dial is no sign that the peer has died. */
SCENARIO(a_link_waits_out_a_firewall_that_rejects_everything) {
    on_tcp_alone();
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, echo, (struct setup){0});
    struct op echoed = {0};
    char in[8];
    check_echo(me, &peer, 8);
    shell("nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; }; add rule inet cut in meta l4proto tcp reject'");
    MUST(fi_trecv(me->ep, in, sizeof in, NULL, peer.addr, ECHO_TAG, 0, &echoed));
    send_now(me, peer.addr, "through", 8, ECHO_TAG), reset_all();
    for (int i = 0; i < 100; i++) pause_ms(10), pump(me);
    mend();
    CHECK(!await(me, &echoed) && !strcmp(in, "through") && !me->anonymous.endings);
    tell(&peer), finish(me, &peer), close_node(me);
}

/* It may learn of the lost link before it is killed. */
static void echo_once_and_receive(struct node *me, struct peer *parent) {
    char bytes[8];
    struct op op = {0};
    send_now(me, parent->addr, bytes, receive_now(me, FI_ADDR_UNSPEC, bytes, sizeof bytes, ECHO_TAG), ECHO_TAG);
    MUST(fi_trecv(me->ep, pages(LARGE), LARGE, NULL, FI_ADDR_UNSPEC, ECHO_TAG, 0, &op));
    hear(me, parent);
}

SCENARIO(a_network_that_the_user_has_left_out_is_not_used) {
    on_tcp_alone();
    setenv("FI_TCP_IFACE", "eth0", 1), setenv("RIPSTOP_PEER_TIMEOUT", "5", 1);
    struct peer peer;
    struct node *me = two_hosts(&peer, echo_once_and_receive);
    struct op sent = {0};
    check_echo(me, &peer, 8), cut_first_network();
    shell("test -z \"$(ss -tHl src 198.18.1.0/24)\"");
    MUST(fi_tsend(me->ep, pages(LARGE), LARGE, NULL, peer.addr, ECHO_TAG, &sent));
    EXPECT(await(me, &sent), FI_ECONNRESET);
    kill_peer(&peer), close_node(me);
}

SCENARIO(a_long_transfer_uses_every_network_that_the_user_has_named) {
    on_tcp_alone();
    setenv("FI_TCP_IFACE", "ETH0; \"eth1\"", 1);
    struct peer peer;
    struct node *me = two_hosts(&peer, echo);
    shell("for n in 0 1; do tc qdisc add dev eth$n root tbf rate 200mbit burst 64k latency 20ms; done");
    for (int i = 0; i < 4; i++) check_echo(me, &peer, LARGE);
    shell("for n in 0 1; do test $(awk \"/eth$n:/ { print \\$10 }\" /proc/self/net/dev) -gt 1000000 || exit 1; done");
    cut_first_network(), check_echo(me, &peer, LARGE);
    tell(&peer), finish(me, &peer), close_node(me);
}

static void lie_in_wait(struct node *me, struct peer *parent) {
    struct op op = {0};
    MUST(fi_trecv(me->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, TAG, 0, &op));
    hear(me, parent), cancel(me, &op);
}

/* As when two hosts share an address: the peer's second one leads to another endpoint, which has its port too. */
SCENARIO(whoever_answers_on_another_network_must_be_the_peer) {
    char rule[300];
    on_tcp_alone();
    setenv("RIPSTOP_PEER_TIMEOUT", "4", 1);
    struct peer peer;
    struct node *me = two_hosts(&peer, echo);
    struct peer other = start(me, lie_in_wait, (struct setup){.host = "198.18.1.1", .port = port_of(peer.name)});
    check_echo(me, &peer, 8), cut_first_network();
    sprintf(rule, "nft 'add table ip divert; add chain ip divert out { type nat hook output priority 0; };"
                  "add rule ip divert out ip daddr 198.18.1.2 dnat to 198.18.1.1; add rule inet cut in iifname eth1 drop'");
    shell(rule);
    /* First for the link that there is, and then for a new one. */
    for (int i = 0; i < 2; i++) {
        struct op op = {0};
        struct fi_msg_tagged message = {.addr = peer.addr, .tag = TAG, .context = &op};
        MUST(fi_tsendmsg(me->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
        EXPECT(await(me, &op), i ? FI_EHOSTUNREACH : FI_ECONNRESET);
    }
    tell(&other), finish(me, &other), kill_peer(&peer), close_node(me);
}

SCENARIO(an_endpoint_behind_a_nat_is_reached_at_what_it_advertises) {
    on_tcp_alone();
    shell("set -e; ip link add wire0 type veth peer name wire1; ip addr add 198.18.0.1/24 dev wire0; ip link set wire0 up;"
          "ip link set wire1 up; nft 'add table ip nat; add chain ip nat out { type nat hook output priority 0; };"
          "add rule ip nat out ip daddr 198.18.0.77 tcp dport 9000 dnat to 198.18.0.1:7000'");
    struct node *me = open_node((struct setup){.host = "198.18.0.1"});
    setenv("RIPSTOP_ADVERTISE", " 198.18.0.77 : 9000", 1);
    struct peer peer = start(me, echo, (struct setup){.host = "198.18.0.1", .port = 7000});
    CHECK(((struct sockaddr_in *)peer.name)->sin_addr.s_addr == inet_addr("198.18.0.77") && port_of(peer.name) == 9000);
    check_echo(me, &peer, LARGE), reset_all(), check_echo(me, &peer, LARGE);
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(a_connection_leaves_from_the_port_that_the_program_chose) {
    on_tcp_alone();
    struct node *me = open_node((struct setup){.type = FI_EP_MSG, .port = 7001});
    struct sockaddr_in name = {AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}, {0}}, source;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(listener, (void *)&name, sizeof name) && !listen(listener, 1));
    MUST(fi_connect(endpoint_for(me, me->info), &name, NULL, 0));
    CHECK(accept(listener, (void *)&source, &(socklen_t){sizeof source}) >= 0);
    EXPECT(port_of(&source), 7001);
}

/* Under a limit that has no room for 16 MiB each. */
SCENARIO(a_neighbour_takes_little_address_space) {
    enum { PEERS = 24 };
    struct peer peers[PEERS];
    setenv("RIPSTOP_TRANSPORTS", "shm", 1), paths = "shm";
    struct node *me = open_node((struct setup){0});
    for (int i = 0; i < PEERS; i++) peers[i] = start(me, echo, (struct setup){0}), stop_peer(&peers[i]);
    for (int i = 0; i < PEERS; i++) {
        resume_peer(&peers[i]), check_echo(me, &peers[i], LARGE), stop_peer(&peers[i]);
        if (!i) limit_growth(PEERS * 4 * MIB);
    }
    for (int i = 0; i < PEERS; i++) resume_peer(&peers[i]), tell(&peers[i]), finish(me, &peers[i]);
    close_node(me);
}

enum { RANKS = 96 };
static char (*names)[FI_NAME_MAX];

static void greet_everybody(struct node *none, struct peer *parent) {
    struct node *me = open_node((struct setup){.wait = FI_WAIT_UNSPEC});
    struct fi_cq_tagged_entry entries[16];
    int rank;
    get(none, parent, &rank, sizeof rank), memcpy(names[rank], me->name, FI_NAME_MAX), tell(parent), hear(none, parent);
    for (int i = 1; i < RANKS; i++) {
        MUST(fi_trecv(me->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, TAG, 0, NULL));
        MUST(fi_tsend(me->ep, NULL, 0, NULL, insert(me, names[(rank + i) % RANKS]), TAG, NULL));
    }
    for (long open = 2 * (RANKS - 1), count; open; open -= count)
        CHECK((count = fi_cq_sread(me->cq, entries, COUNT(entries), NULL, patience * 1000)) > 0);
    tell(parent), hear(none, parent);
}

/* The limit on a process's descriptors is also the limit on all that its user has in flight. */
SCENARIO(ranks_with_few_descriptors_stay_on_shared_memory) {
    struct peer ranks[RANKS];
    leave_the_host(), drop_privileges(), limit_descriptors(512), paths = "both";
    setenv("RIPSTOP_TRANSPORTS", "shm,tcp", 1);
    names = mmap(NULL, RANKS * sizeof *names, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < RANKS; i++) ranks[i] = start(NULL, greet_everybody, (struct setup){0}), put(&ranks[i], &i, sizeof i);
    for (int i = 0; i < RANKS; i++) hear(NULL, &ranks[i]);
    for (int i = 0; i < RANKS; i++) tell(&ranks[i]);
    for (int i = 0; i < RANKS; i++) hear(NULL, &ranks[i]);
    shell("test -z \"$(ss -tH state established)\"");
    for (int i = 0; i < RANKS; i++) tell(&ranks[i]), finish(NULL, &ranks[i]);
}

enum { QUESTIONS = 60, QUESTION = 512 * KIB };

static void ask_at_length(struct node *me, struct peer *parent) {
    char *bytes = pages(QUESTION);
    for (int i = 0; i < QUESTIONS; i++)
        send_now(me, parent->addr, bytes, QUESTION, TAG), receive_now(me, parent->addr, bytes, 8, TAG);
    hear(me, parent);
}

/* Those with data, on all of this process's TCP sockets. */
static long packets_sent(void) {
    long packets = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++) {
        struct tcp_info info;
        if (!getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}))
            packets += info.tcpi_data_segs_out - info.tcpi_total_retrans;
    }
    return packets;
}

SCENARIO(the_reply_to_a_long_message_takes_its_acknowledgement_along) {
    struct node *me = open_node((struct setup){0});
    struct peer peer = start(me, ask_at_length, (struct setup){0});
    char *bytes = pages(QUESTION);
    long before = packets_sent();
    for (int i = 0; i < QUESTIONS; i++)
        receive_now(me, peer.addr, bytes, QUESTION, TAG), send_now(me, peer.addr, bytes, 8, TAG);
    /* Every fourth is followed by a grant of credit. */
    long packets = packets_sent() - before;
    CHECK(packets >= QUESTIONS && packets < QUESTIONS * 7 / 4);
    tell(&peer), finish(me, &peer), close_node(me);
}
