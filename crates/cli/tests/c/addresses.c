/* The addresses that servers choose. Those with two hosts need root and `ip`. */
#include "harness.h"
#include <arpa/inet.h>
#include <net/if.h>
#include <sched.h>

#define API FI_VERSION(1, 17)

/* One side speaks first. Each takes only what comes from the address that it knows the other by. */
static void converse(struct node *me, struct peer *peer, bool first) {
    char *in = pages(LARGE);
    tell(peer), hear(NULL, peer);
    if (first) send_now(me, peer->addr, patterned(LARGE, 1), LARGE, 1);
    EXPECT(receive_now(me, peer->addr, in, LARGE, 1), LARGE);
    CHECK(has_pattern(in, LARGE, 1));
    if (!first) send_now(me, peer->addr, in, LARGE, 1);
    tell(peer), hear(me, peer);
}

/* A node of the shm alias, with the address that a node and a service make. */
static struct node *open_named(const char *node, const char *service) {
    struct node *me = open_node((struct setup){.provider = "shm"});
    struct fi_info *hints = hints_for((struct setup){.provider = "shm"});
    MUST(fi_close(&me->ep->fid)), fi_freeinfo(me->info);
    MUST(fi_getinfo(API, node, service, FI_SOURCE | FI_NUMERICHOST, hints, &me->info));
    me->ep = add_endpoint(me, me->name);
    return fi_freeinfo(hints), me;
}

static void call_by_name(struct node *none, struct peer *server) {
    (void)none;
    char name[256], shown[256];
    struct node *me = open_node((struct setup){.provider = "shm"});
    get(NULL, server, name, sizeof name);
    server->addr = insert(me, name);
    MUST(fi_av_lookup(me->av, server->addr, shown, &(size_t){sizeof shown}));
    CHECK(!strcmp(shown, name));
    put(server, me->name, sizeof me->name);
    converse(me, server, true), close_node(me);
}

static void serve_as(struct node *me, const char name[256]) {
    struct peer client = start(NULL, call_by_name, (struct setup){0});
    put(&client, name, 256), get(NULL, &client, client.name, sizeof client.name);
    client.addr = insert(me, client.name);
    converse(me, &client, false), finish(me, &client);
}

static void knock_as_another_user(struct node *none, struct peer *owner) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct op op = {0};
    none, get(NULL, owner, &address.sin_port, sizeof address.sin_port), drop_privileges();
    struct node *me = open_node((struct setup){.provider = "tcp"});
    MUST(fi_tsend(me->ep, NULL, 0, NULL, insert(me, (void *)&address), 1, &op));
    EXPECT(await(me, &op), FI_ECONNREFUSED), close_node(me);
}

SCENARIO(the_shm_alias_takes_no_other_user) {
    unsetenv("RIPSTOP_TRANSPORTS"), paths = "shm";
    struct peer stranger = start(NULL, knock_as_another_user, (struct setup){0});
    struct node *me = open_node((struct setup){.provider = "shm"});
    uint16_t port = htons(atoi(strrchr(me->name, ':') + 1));
    put(&stranger, &port, sizeof port), finish(me, &stranger), close_node(me);
}

SCENARIO(a_program_chooses_its_shm_name) {
    char name[256] = {0}, second[256] = {0}, given[256] = {0};
    paths = "shm";
    sprintf(name, "fi_shm://server-%d", getpid());
    struct node *me = open_named(name, NULL);
    CHECK(!strcmp(me->name, name));
    serve_as(me, name);

    /* Another endpoint from the same fi_info is numbered, as in libfabric. */
    struct node other = *me;
    other.ep = add_endpoint(me, second);
    CHECK(!strncmp(second, name, strlen(name)) && second[strlen(name)] == ':');
    serve_as(&other, second);
    MUST(fi_close(&other.ep->fid));

    MUST(fi_endpoint(me->domain, me->info, &other.ep, NULL));
    EXPECT(fi_setname(&other.ep->fid, name, strlen(name) + 1), -FI_EADDRINUSE);
    sprintf(given, "a name with no scheme %0100d", getpid());
    MUST(fi_setname(&other.ep->fid, given, strlen(given) + 1));
    MUST(fi_ep_bind(other.ep, &me->av->fid, 0)), MUST(fi_ep_bind(other.ep, &me->cq->fid, FI_TRANSMIT | FI_RECV)), MUST(fi_enable(other.ep));
    CHECK(!fi_getname(&other.ep->fid, second, &(size_t){sizeof second}) && !strcmp(second, given));
    serve_as(&other, given);
    MUST(fi_close(&other.ep->fid));
    close_node(me);

    /* A name is free again once it is closed, and a send to one that nobody holds fails. */
    me = open_named(name + strlen("fi_shm://"), NULL);
    serve_as(me, name);
    struct op op = {0};
    MUST(fi_tsend(me->ep, NULL, 0, NULL, insert(me, given), 1, &op));
    EXPECT(await(me, &op), FI_ECONNREFUSED);
    close_node(me);

    me = open_named(name + strlen("fi_shm://"), "store");
    sprintf(name, "fi_ns://server-%d:store", getpid());
    CHECK(!strcmp(me->name, name));
    serve_as(me, name), close_node(me);
}

/* What Mercury does for ofi+sockets. */
SCENARIO(sockets_takes_a_vector_with_room_for_receive_contexts) {
    struct fi_info *hints = hints_for((struct setup){.provider = "sockets", .progress = FI_PROGRESS_AUTO}), *info;
    hints->ep_attr->protocol = FI_PROTO_SOCK_TCP, hints->addr_format = FI_SOCKADDR_IN;
    hints->domain_attr->control_progress = FI_PROGRESS_AUTO;
    MUST(fi_getinfo(API, NULL, NULL, 0, hints, &info));
    CHECK(!strcmp(info->domain_attr->name, "lo"));
    fi_freeinfo(hints), fi_freeinfo(info);

    struct node *me = open_node((struct setup){.provider = "sockets"});
    MUST(fi_close(&me->ep->fid)), MUST(fi_close(&me->av->fid));
    MUST(fi_av_open(me->domain, &(struct fi_av_attr){.rx_ctx_bits = 8}, &me->av, NULL));
    me->ep = add_endpoint(me, me->name);
    struct peer peer = start(me, echo, (struct setup){.provider = "sockets"});
    peer.addr = fi_rx_addr(peer.addr, 0, 8);
    check_echo(me, &peer, 8);
    tell(&peer), finish(me, &peer), close_node(me);
}
