/* Somebody on the way between two endpoints, who reads, alters and repeats what passes. */
#include "harness.h"
#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>

enum { TAG = 1, CAPTURE_MAX = 32 * MIB, SECRET_AT = 16, SECRET_LEN = 16 };
enum deed { NOTHING, FLIP, REPEAT, DROP, SHORTEN, CUT_OFF };

/* The tap's deed is done to the next piece that a dialer sends, and is then NOTHING again. */
static struct tap {
    _Atomic enum deed deed;
    size_t offset;
    _Atomic size_t length;
    char capture[CAPTURE_MAX];
} *tap;

static struct sockaddr_in at(const char *host, int port) { return (struct sockaddr_in){AF_INET, htons(port), {inet_addr(host)}, {0}}; }

static int connect_to(struct sockaddr_in address) {
    int socket_ = socket(AF_INET, SOCK_STREAM, 0);
    return MUST(connect(socket_, (void *)&address, sizeof address)), socket_;
}

/* Returns whether the connection goes on. */
static bool pass_on(int from, int to, bool is_dialers) {
    static char piece[256 * KIB];
    long length = read(from, piece, sizeof piece);
    if (length <= 0) return false;
    CHECK(tap->length + length <= CAPTURE_MAX);
    memcpy(tap->capture + tap->length, piece, length), tap->length += length;
    enum deed deed = is_dialers ? tap->deed : NOTHING;
    if (deed == FLIP) piece[tap->offset % length] ^= 4;
    if (deed == SHORTEN || deed == CUT_OFF) length -= 10;
    for (int copies = deed == REPEAT ? 2 : deed != DROP; copies--;) send(to, piece, length, MSG_NOSIGNAL);
    if (deed) tap->deed = NOTHING;
    return deed != CUT_OFF;
}

/* Endpoints bind .1 and advertise .2, where this listens. */
static void relay(struct node *none, struct peer *parent) {
    struct pollfd watched[64] = {{.fd = socket(AF_INET, SOCK_STREAM, 0), .events = POLLIN}};
    int port;
    get(none, parent, &port, sizeof port);
    struct sockaddr_in address = at("198.18.0.2", port);
    CHECK(!bind(watched->fd, (void *)&address, sizeof address) && !listen(watched->fd, 16)), tell(parent);
    for (size_t count = 1; poll(watched, count, -1) > 0;) {
        /* Each dialer's socket has an odd index, and is followed by that of its acceptor. */
        for (size_t i = 1; i < count; i++) {
            size_t other = i % 2 ? i + 1 : i - 1;
            if (watched[i].fd < 0 || !watched[i].revents || pass_on(watched[i].fd, watched[other].fd, i % 2)) continue;
            for (struct pollfd *end = watched + (i < other ? i : other), *last = end + 2; end < last; end->fd = -1, end++)
                setsockopt(end->fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)), close(end->fd);
        }
        if (!watched->revents) continue;
        CHECK(count + 2 <= COUNT(watched));
        watched[count++] = (struct pollfd){.fd = accept(watched->fd, NULL, NULL), .events = POLLIN};
        watched[count++] = (struct pollfd){.fd = connect_to(at("198.18.0.1", port)), .events = POLLIN};
    }
}

static void make_a_host(void) {
    leave_the_host(), shell("ip addr add 198.18.0.1/32 dev lo; ip addr add 198.18.0.2/32 dev lo");
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    tap = mmap(NULL, sizeof *tap, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static struct node *open_tapped(struct setup setup, struct peer *tapper) {
    tap->length = 0, *tapper = start(NULL, relay, setup);
    setup.host = "198.18.0.1", setup.progress = FI_PROGRESS_AUTO, setenv("RIPSTOP_ADVERTISE", "198.18.0.2", 1);
    struct node *node = setup.type == FI_EP_MSG ? listening_node(setup) : open_node(setup);
    unsetenv("RIPSTOP_ADVERTISE");
    return put(tapper, &(int){port_of(node->name)}, sizeof(int)), hear(NULL, tapper), node;
}

static bool was_seen(const void *bytes, size_t length) { return memmem(tap->capture, tap->length, bytes, length); }

static void pass(struct node *from, fi_addr_t addr, struct node *to, size_t length, unsigned seed) {
    struct op sent = {0};
    char *out = patterned(length, seed), *in = pages(length);
    POST(from, fi_tsend(from->ep, out, length, NULL, addr, TAG, &sent));
    CHECK(receive_now(to, FI_ADDR_UNSPEC, in, length, TAG) == length && has_pattern(in, length, seed) && !await(from, &sent));
    munmap(out, length), munmap(in, length);
}

SCENARIO(a_capture_holds_no_secret_and_with_encryption_no_payload) {
    enum { PLAIN, BY_NAME, BY_KEY };
    make_a_host();
    for (int way = PLAIN; way <= BY_KEY; way++) {
        struct setup setup = {.key = way == BY_KEY ? "a key for the whole job" : NULL, .plain_names = way == BY_KEY, .progress = FI_PROGRESS_AUTO};
        struct peer tapper;
        setenv("RIPSTOP_ENCRYPT", way ? "1" : "0", 1);
        struct node *server = open_tapped(setup, &tapper), *me = open_node(setup);
        fi_addr_t addr = insert(me, server->name);
        /* Every stretch of the pattern is in every other that is long enough. */
        for (size_t length = 16; length <= 4 * MIB; length *= 4) pass(me, addr, server, length, 1);
        CHECK(tap->length > 4 * MIB), EXPECT(was_seen(patterned(16, 1), 16), way == PLAIN);
        CHECK(setup.key ? !was_seen(setup.key, strlen(setup.key)) : !was_seen(server->name + SECRET_AT, SECRET_LEN) && !was_seen(me->name + SECRET_AT, SECRET_LEN));
        close_node(me), close_node(server), kill_peer(&tapper);
    }
}

SCENARIO(a_connections_data_is_encrypted_too) {
    const char *asked = "the dialer's own words", *answered = "the acceptor's own words";
    make_a_host();
    for (int round = 0; round < 4; round++) {
        struct setup setup = {.type = FI_EP_MSG, .progress = FI_PROGRESS_AUTO};
        struct peer tapper;
        bool encrypts = round / 2, accepts = round % 2;
        setenv("RIPSTOP_ENCRYPT", encrypts ? "1" : "0", 1);
        struct node *server = open_tapped(setup, &tapper), *me = open_node(setup);
        me->ep = add_endpoint(me, me->name), MUST(fi_connect(me->ep, server->name, asked, strlen(asked)));
        struct event request = next_event(server);
        CHECK(request.kind == FI_CONNREQ && !strcmp(request.data, asked));
        if (accepts) server->ep = endpoint_for(server, request.info), MUST(fi_accept(server->ep, answered, strlen(answered)));
        else MUST(fi_reject(server->pep, request.info->handle, answered, strlen(answered)));
        struct event answer = next_event(me);
        CHECK(!strcmp(answer.data, answered) && answer.error.err == (accepts ? 0 : FI_ECONNREFUSED));
        if (accepts) pass(me, 0, server, LARGE, 1), pass(server, 0, me, 16, 1), EXPECT(was_seen(patterned(16, 1), 16), !encrypts);
        CHECK(was_seen(asked, strlen(asked)) == !encrypts && was_seen(answered, strlen(answered)) == !encrypts);
        fi_freeinfo(request.info), close_node(me), close_node(server), kill_peer(&tapper);
    }
}

SCENARIO(an_encrypted_record_that_is_altered_repeated_or_cut_is_sent_again) {
    /* The offsets are those of an envelope's length, its tag, its zeros, and a payload. */
    struct { enum deed deed; size_t offset; } deeds[] = {{FLIP, 1}, {FLIP, 10}, {FLIP, 40}, {FLIP, 500}, {REPEAT, 0}, {DROP, 0}, {SHORTEN, 0}, {CUT_OFF, 0}};
    enum { LENGTH = 1000 };
    make_a_host(), setenv("RIPSTOP_ENCRYPT", "1", 1);
    for (size_t i = 0; i < COUNT(deeds); i++) {
        struct peer tapper;
        struct node *server = open_tapped((struct setup){0}, &tapper), *me = open_node((struct setup){.progress = FI_PROGRESS_AUTO});
        fi_addr_t addr = insert(me, server->name);
        char in[LENGTH];
        pass(me, addr, server, LARGE, 1), pass(me, addr, server, LENGTH, 1);
        tap->offset = deeds[i].offset, tap->deed = deeds[i].deed;
        send_now(me, addr, patterned(LENGTH, 2), LENGTH, TAG), UNTIL(me, !tap->deed);
        send_now(me, addr, patterned(LENGTH, 3), LENGTH, TAG);
        for (unsigned seed = 2; seed <= 3; seed++) CHECK(receive_now(server, FI_ADDR_UNSPEC, in, LENGTH, TAG) == LENGTH && has_pattern(in, LENGTH, seed));
        pass(me, addr, server, LARGE, 4), EXPECT(me->anonymous.endings + server->anonymous.endings, 0);
        close_node(me), close_node(server), kill_peer(&tapper);
    }
}

SCENARIO(a_dial_that_is_repeated_from_a_capture_is_refused) {
    enum { STEP_AT = 12, REFUSAL = 5 };
    make_a_host();
    struct peer tapper;
    struct node *server = open_tapped((struct setup){0}, &tapper), *me = open_node((struct setup){0});
    char answer[128];
    pass(me, insert(me, server->name), server, 100, 1);
    int repeater = connect_to(at("198.18.0.1", port_of(server->name)));
    EXPECT(write(repeater, tap->capture, tap->length), tap->length);
    CHECK(recv(repeater, answer, sizeof answer, MSG_WAITALL) == sizeof answer && answer[STEP_AT] == REFUSAL);
    close(repeater), close_node(me), close_node(server), kill_peer(&tapper);
}

SCENARIO(an_endpoint_that_encrypts_links_to_none_that_does_not) {
    make_a_host();
    for (int dialer_encrypts = 0; dialer_encrypts < 2; dialer_encrypts++) {
        struct peer tapper;
        struct op sent = {0};
        setenv("RIPSTOP_ENCRYPT", dialer_encrypts ? "0" : "1", 1);
        struct node *server = open_tapped((struct setup){0}, &tapper);
        setenv("RIPSTOP_ENCRYPT", dialer_encrypts ? "1" : "0", 1);
        struct node *me = open_node((struct setup){0});
        struct fi_msg_tagged message = {&(struct iovec){patterned(16, 1), 16}, NULL, 1, insert(me, server->name), TAG, 0, &sent, 0};
        MUST(fi_tsendmsg(me->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE));
        CHECK(await(me, &sent) == FI_ECONNREFUSED && !(dialer_encrypts && was_seen(patterned(16, 1), 16)));
        /* With neither a secret nor a key, there would be nothing to tell the peer from somebody on the way. */
        struct sockaddr_in *source = me->info->src_addr;
        struct fid_ep *public;
        source->sin_port = htons(7000);
        EXPECT(fi_endpoint(me->domain, me->info, &public, NULL), dialer_encrypts ? -FI_EINVAL : 0);
        if (!dialer_encrypts) MUST(fi_close(&public->fid));
        close_node(me), close_node(server), kill_peer(&tapper);
    }
}
