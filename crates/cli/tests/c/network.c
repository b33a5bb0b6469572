/* Scenarios in network namespaces of their own. They need root, `ip` and `nft`. */
#include "harness.h"

SCENARIO(tunnels_and_bridges_rank_last) {
    const char *expected[] = {"wire1", "wire0", "br0", "tun0", "lo"};
    struct fi_info *hints = hints_for((struct setup){0}), *list;
    leave_the_host();
    /* Alone, loopback serves for remote peers too. */
    hints->caps |= FI_REMOTE_COMM;
    CHECK(!fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &list) && !strcmp(list->domain_attr->name, "lo"));
    fi_freeinfo(list);

    /* A tunnel has a carrier only while something holds it, so a veth stands in by its name. */
    shell("set -e; ip link add tun0 type veth peer name spare; ip link add br0 type bridge;"
          "ip link add wire0 type veth peer name wire1; ip link set spare master br0; n=0;"
          "for link in tun0 br0 wire0 wire1; do n=$((n + 1)); ip addr add 198.18.$n.1/24 dev $link; ip link set $link up; done;"
          "ip link set spare up; ip route add default dev wire1");
    await_carriers();
    hints->caps &= ~FI_REMOTE_COMM;
    MUST(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &list));
    struct fi_info *first = list;
    for (size_t i = 0; i < COUNT(expected); i++, list = list->next) {
        CHECK(list && !strcmp(list->domain_attr->name, expected[i]));
        EXPECT(!(list->caps & FI_REMOTE_COMM), !strcmp(expected[i], "lo"));
    }
    CHECK(!list);
    fi_freeinfo(first), fi_freeinfo(hints);
}

SCENARIO(a_passive_endpoint_with_no_host_listens_on_every_interface) {
    leave_the_host();
    shell("ip link add wire0 type veth peer name wire1; ip addr add 198.18.0.1/24 dev wire0; ip link set wire0 up");
    struct node *me = listening_node((struct setup){.type = FI_EP_MSG, .host = "0.0.0.0", .plain_names = true});
    struct sockaddr_in name = *(struct sockaddr_in *)me->name;
    CHECK(name.sin_addr.s_addr != INADDR_ANY);
    for (int i = 0; i < 2; i++) {
        struct fid_ep *ep = add_endpoint(me, (char[FI_NAME_MAX]){0});
        name.sin_addr.s_addr = htonl(i ? INADDR_LOOPBACK : 0xc6120001);
        MUST(fi_connect(ep, &name, NULL, 0));
        struct fi_info *request = next_event(me).info;
        MUST(fi_close(&ep->fid)), MUST(fi_close(request->handle)), fi_freeinfo(request);
    }
    close_node(me);
}

SCENARIO(an_endpoint_on_a_wildcard_address_answers_on_every_interface) {
    leave_the_host();
    shell("set -e; ip link add wire0 type veth peer name wire1; for n in 0 1; do"
          " ip addr add 198.18.$n.1/24 dev wire$n; ip link set wire$n up; done");
    struct node *server = open_node((struct setup){.host = "0.0.0.0", .port = 7000, .progress = FI_PROGRESS_AUTO});
    struct sockaddr_in name = *(struct sockaddr_in *)server->name;
    CHECK(name.sin_addr.s_addr != INADDR_ANY && port_of(&name) == 7000);
    const uint32_t hosts[] = {0xc6120001, 0xc6120101, INADDR_LOOPBACK};
    for (size_t i = 0; i < COUNT(hosts); i++) {
        struct node *client = open_node((struct setup){.host = "198.18.1.1", .progress = FI_PROGRESS_AUTO});
        name.sin_addr.s_addr = htonl(hosts[i]);
        fi_addr_t to = insert(client, &name), back = insert(server, client->name);
        char text[4];
        send_now(client, to, "ask", 4, 1), receive_now(server, back, text, 4, 1);
        /* The reply comes from the address that the client knows. */
        send_now(server, back, "yes", 4, 2), receive_now(client, to, text, 4, 2);
        CHECK(!strcmp(text, "yes"));
        close_node(client);
    }
    close_node(server);
}

/* The addresses that are offered under this setting, in order, as their last two numbers. */
static const char *offered(const char *setting) {
    static char text[100];
    struct fi_info *hints = hints_for((struct setup){0}), *list = NULL;
    setenv("FI_TCP_IFACE", setting, 1), *text = 0;
    fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &list);
    for (struct fi_info *info = list; info; info = info->next) {
        uint32_t address = ntohl(((struct sockaddr_in *)info->src_addr)->sin_addr.s_addr);
        sprintf(text + strlen(text), "%s%d.%d", *text ? " " : "", address >> 8 & 255, address & 255);
    }
    return fi_freeinfo(list), fi_freeinfo(hints), text;
}

SCENARIO(interfaces_are_chosen_by_names_prefixes_and_subnets) {
    leave_the_host();
    shell("set -e; ip link add eth1 type veth peer name eth10; ip link add ib0 type veth peer name ib1; n=0;"
          "for link in eth1 eth10 ib0 ib1 eth1; do n=$((n + 1)); ip addr add 198.18.$n.1/24 dev $link; ip link set $link up; done");
    await_carriers();
    const char *cases[][2] = {
        {"eth10", "2.1"}, {"eth1", "1.1 5.1"}, {"ib1,eth10", "4.1 2.1"}, {" absent0 , ib1 ib0,", "4.1 3.1"}, {"eth10*", "2.1"},
        {"198.18.5.0/24", "5.1"}, {"198.18.4.1,lo", "4.1 0.1"}, {"eth2,10.0.0.0/8", ""},
    };
    for (size_t i = 0; i < COUNT(cases); i++) EXPECT(strcmp(offered(cases[i][0]), cases[i][1]) ? i + 1 : 0, 0);
    CHECK(strlen(offered("ib")) == 7 && strstr(offered("ib"), "3.1") && strstr(offered("ib"), "4.1"));
}

SCENARIO(a_dial_leaves_from_the_address_that_the_program_chose) {
    leave_the_host();
    shell("set -e; ip link add wire0 type veth peer name wire1; for n in 0 1; do"
          " ip addr add 198.18.0.$((n + 1))/24 dev wire$n; ip link set wire$n up; done");
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    struct node *me = open_node((struct setup){.host = "198.18.0.2"});
    struct sockaddr_in name = {AF_INET, htons(7000), {htonl(0xc6120001)}, {0}}, source;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(listener, (void *)&name, sizeof name) && !listen(listener, 1));
    MUST(fi_tsend(me->ep, NULL, 0, NULL, insert(me, &name), 1, NULL));
    CHECK(accept(listener, (void *)&source, &(socklen_t){sizeof source}) >= 0);
    EXPECT(ntohl(source.sin_addr.s_addr), 0xc6120002);
}

static void lend_from_afar(struct node *none, struct peer *parent) {
    (void)none;
    leave_the_host();
    tell(parent), hear(NULL, parent);
    shell("ip addr add 198.18.0.2/24 dev far && ip link set far up");
    struct node *me = open_node((struct setup){.host = "198.18.0.2"});
    swap_names(me, parent);
    lender(me, parent);
    close_node(me);
}

SCENARIO(a_silent_host_times_out_and_comes_back) {
    enum { TIMEOUT = 4 };
    enum { IDLE, WRITING, STOPPED_AND_FULL, NEVER_MET, SITUATIONS };
    char command[200];
    setenv("RIPSTOP_PEER_TIMEOUT", "4", 1);
    leave_the_host();
    struct peer peer = start(NULL, lend_from_afar, (struct setup){0});
    hear(NULL, &peer);
    sprintf(command, "ip link add near type veth peer name far netns %d", peer.pid);
    shell(command), shell("ip addr add 198.18.0.1/24 dev near && ip link set near up");
    tell(&peer);
    struct node *me = open_node((struct setup){.host = "198.18.0.1"});
    swap_names(me, &peer);
    uint64_t key = borrow(me, &peer).key;
    void *bytes = pages(LENT);

    for (int situation = SITUATIONS; situation--;) {
        struct op op = {0};
        if (situation != NEVER_MET) check_echo(me, &peer, LARGE);
        if (situation == STOPPED_AND_FULL) stop_peer(&peer), MUST(fi_write(me->ep, bytes, LENT, NULL, peer.addr, 0, key, &op));
        pump_ms(me, 300);
        shell("nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; policy drop; };"
              "add chain inet cut out { type filter hook output priority 0; policy drop; }'");
        double cut = now();
        if (situation == IDLE) MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 1, 0, &op));
        else if (situation != STOPPED_AND_FULL) MUST(fi_write(me->ep, bytes, LENT, NULL, peer.addr, 0, key, &op));
        UNTIL(me, (pause_ms(1), op.endings));
        EXPECT(op.entry.err, situation == NEVER_MET ? FI_EHOSTUNREACH : FI_ECONNRESET);
        /* Before Linux 6.15 the probes of a full window grow rare, so only the lower bound holds everywhere. */
        CHECK(now() - cut > TIMEOUT - 2 && (now() - cut < TIMEOUT + 2 || situation == STOPPED_AND_FULL));
        shell("nft delete table inet cut");
        if (situation == STOPPED_AND_FULL) resume_peer(&peer);
    }
    check_echo(me, &peer, LARGE);
    tell(&peer), finish(me, &peer), close_node(me);
}
