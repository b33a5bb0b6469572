/* Address vectors that processes share by a name. */
#include "harness.h"

static char name[32];

static int open_shared(struct node *me, uint64_t flags, struct fid_av **av, void **map) {
    struct fi_av_attr attr = {.type = FI_AV_MAP, .name = name, .count = 4, .map_addr = (void *)8, .flags = flags};
    int error = fi_av_open(me->domain, &attr, av, NULL);
    return *map = attr.map_addr, error;
}

static struct sockaddr_in made_up(int number) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(1000 + number), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

/* It reaches a private endpoint whose name it was never given, and sees changes that come after its opening. */
static void reads_the_vector(struct node *me, struct peer *parent) {
    struct node own = *me;
    struct sockaddr_in address = made_up(0);
    fi_addr_t *map;
    MUST(open_shared(me, FI_READ, &own.av, (void **)&map));
    own.ep = add_endpoint(&own, own.name);
    EXPECT(fi_av_insert(own.av, &address, 1, NULL, 0, NULL), 0);
    EXPECT(fi_av_remove(own.av, map, 1, 0), -FI_EACCES);
    send_now(&own, map[0], "first", 5, 1);
    hear(me, parent);
    EXPECT(fi_av_lookup(own.av, map[0], &address, &(size_t){sizeof address}), -FI_EINVAL);
    send_now(&own, map[1], "second", 6, 2);
    hear(me, parent);
    MUST(fi_close(&own.ep->fid)), MUST(fi_close(&own.av->fid));
}

SCENARIO(a_named_address_vector_is_shared_between_processes) {
    may_be_relayed("each link carries one word");
    struct setup setup = {.more_caps = FI_SHARED_AV, .anywhere = true, .cold = true};
    struct node *me = open_node(setup), shared = *me;
    char word[8];
    void *map;
    sprintf(name, "test %d", getpid());
    EXPECT(open_shared(me, FI_READ, &shared.av, &map), -FI_ENOENT);
    MUST(open_shared(me, 0, &shared.av, &map));
    fi_addr_t first = insert(&shared, me->name);
    struct peer peer = start(me, reads_the_vector, setup);
    EXPECT(receive_now(me, FI_ADDR_UNSPEC, word, sizeof word, 1), 5);
    /* An index is not used again, since another process may remember its last holder. */
    MUST(fi_av_remove(shared.av, &first, 1, 0)), EXPECT(insert(&shared, me->name), 1);
    tell(&peer);
    EXPECT(receive_now(me, FI_ADDR_UNSPEC, word, sizeof word, 2), 6);
    MUST(fi_close(&shared.av->fid));
    EXPECT(open_shared(me, FI_READ, &shared.av, &map), -FI_ENOENT);
    tell(&peer), finish(me, &peer), close_node(me);
}

enum { WRITERS = 4, EACH = 200 };

static void fills_the_vector(struct node *, struct peer *parent) {
    struct node *me = open_node((struct setup){0}), shared = *me;
    fi_addr_t indices[WRITERS * EACH];
    void *map;
    int own;
    get(NULL, parent, &own, sizeof own);
    MUST(open_shared(me, 0, &shared.av, &map));
    tell(parent), hear(NULL, parent);
    for (int i = 0; i < WRITERS * EACH; i++) {
        int number = (i + own * EACH) % (WRITERS * EACH);
        struct sockaddr_in address = made_up(number);
        indices[number] = insert(&shared, &address);
    }
    put(parent, indices, sizeof indices), hear(NULL, parent);
    MUST(fi_close(&shared.av->fid)), close_node(me);
}

SCENARIO(processes_that_make_and_fill_one_vector_at_once_agree_on_it) {
    struct peer peers[WRITERS];
    static fi_addr_t indices[WRITERS][WRITERS * EACH];
    bool taken[WRITERS * EACH] = {0};
    sprintf(name, "test %d", getpid());
    for (int i = 0; i < WRITERS; i++) peers[i] = start(NULL, fills_the_vector, COLD);
    for (int i = 0; i < WRITERS; i++) put(&peers[i], &i, sizeof i);
    for (int i = 0; i < WRITERS; i++) hear(NULL, &peers[i]);
    for (int i = 0; i < WRITERS; i++) tell(&peers[i]);
    for (int i = 0; i < WRITERS; i++) get(NULL, &peers[i], indices[i], sizeof indices[i]), MUST(memcmp(indices[i], indices[0], sizeof *indices));
    for (int i = 0; i < WRITERS * EACH; i++) CHECK(indices[0][i] < COUNT(taken) && !taken[indices[0][i]]), taken[indices[0][i]] = true;
    for (int i = 0; i < WRITERS; i++) tell(&peers[i]), finish(NULL, &peers[i]);
}
