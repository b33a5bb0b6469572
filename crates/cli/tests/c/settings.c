/* Settings as people write them, and the providers that job scripts name. */
#include "harness.h"
#include <netinet/tcp.h>

#define API FI_VERSION(1, 17)
#define DIGITS "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
#define BYTES(literal) literal, sizeof literal - 1

/* Whether a process with this key file is let in by one whose auth_key is `secret`. */
static bool opens(const char *secret, const char *file, size_t length) {
    char path[] = "/tmp/ripstop-key-XXXXXX";
    int fd = mkstemp(path);
    EXPECT(write(fd, file, length), length), close(fd);
    setenv("RIPSTOP_KEY_FILE", path, 1);
    struct node *me = open_node((struct setup){0});
    unsetenv("RIPSTOP_KEY_FILE"), unsetenv("RIPSTOP_OLD_KEY_FILE"), unlink(path);
    struct peer peer = start(me, idle, (struct setup){.key = secret});
    struct op op = {0};
    MUST(fi_tsend(me->ep, "", 1, NULL, peer.addr, 1, &op));
    int error = await(me, &op);
    tell(&peer), finish(me, &peer), close_node(me);
    return !error;
}

SCENARIO(a_key_file_is_the_same_key_however_it_is_saved) {
    /* The key of a file from `ripstop key` has always been all of its bytes. */
    const char *key = DIGITS "\n";
    const char *saved[] = {key, DIGITS "\r\n", DIGITS "\r", DIGITS, DIGITS " \t\n", "\xef\xbb\xbf" DIGITS "\r\n", "\n " DIGITS "\n\n"};
    for (size_t i = 0; i < COUNT(saved); i++) CHECK(opens(key, saved[i], strlen(saved[i])));
    char utf16[2 + 2 * 66] = "\xff\xfe";
    for (size_t i = 0; i < 66; i++) utf16[2 + 2 * i] = saved[1][i];
    CHECK(opens(key, utf16, sizeof utf16));
    CHECK(!opens(key, BYTES("1" DIGITS "\n")));

    CHECK(opens("a phrase with no line end", BYTES("a phrase with no line end")));
    CHECK(opens("a phrase\non two lines\n", BYTES("a phrase\r\non two lines\r\n")));
    CHECK(opens(" \x80 every binary byte counts\r\n", BYTES(" \x80 every binary byte counts\r\n")));
}

SCENARIO(a_peer_with_the_old_key_gets_in_until_that_is_dropped) {
    char path[] = "/tmp/ripstop-key-XXXXXX";
    int fd = mkstemp(path);
    const char *old = "the secret of last year";
    EXPECT(write(fd, old, strlen(old)), strlen(old)), close(fd);
    CHECK(!opens(old, BYTES(DIGITS)));
    setenv("RIPSTOP_OLD_KEY_FILE", path, 1), CHECK(opens(old, BYTES(DIGITS)));
    setenv("RIPSTOP_OLD_KEY_FILE", path, 1), CHECK(opens(DIGITS "\n", BYTES(DIGITS)));
    unlink(path);
}

/* The seconds for which the kernel probes a silent host on this process's idle TCP link. */
static int seconds_of_probing(void) {
    for (int fd = 0; fd < 256; fd++) {
        int on, first, interval, count;
#define OPTION(level, name, value) !getsockopt(fd, level, name, &value, &(socklen_t){sizeof value})
        if (OPTION(SOL_SOCKET, SO_KEEPALIVE, on) && on && OPTION(IPPROTO_TCP, TCP_KEEPIDLE, first) &&
            OPTION(IPPROTO_TCP, TCP_KEEPINTVL, interval) && OPTION(IPPROTO_TCP, TCP_KEEPCNT, count))
            return first + interval * count;
    }
    return 0;
}

SCENARIO(the_peer_timeout_is_ten_minutes_unless_set_in_any_unit) {
    const struct { const char *text; int seconds; } cases[] = {
        {"", 600}, {"90", 90}, {"45 S\r", 45}, {"1.5min", 90}, {"2h", 7200}, {"\"15000ms\"", 15}, {"1 day", 86400},
    };
    setenv("RIPSTOP_TRANSPORTS", "tcp", 1);
    for (size_t i = 0; i < COUNT(cases); i++) {
        setenv("RIPSTOP_PEER_TIMEOUT", cases[i].text, 1);
        struct node *me = open_node((struct setup){0});
        struct peer peer = start(me, echo, (struct setup){0});
        check_echo(me, &peer, 8);
        /* The link then dials for the other half. */
        EXPECT(seconds_of_probing(), cases[i].seconds / 2);
        /* A death is not waited for. */
        struct op op = {0};
        MUST(fi_trecv(me->ep, NULL, 0, NULL, peer.addr, 1, 0, &op));
        kill_peer(&peer);
        EXPECT(await(me, &op), FI_ECONNRESET);
        close_node(me);
    }
}

SCENARIO(a_range_of_ports_means_what_it_does_to_libfabric) {
    const struct { const char *low, *high; int least, most; } cases[] = {
        {"0x6000", "24600 # the firewall's", 24576, 24600},
        {"65500", "99999", 65500, 65535},
        {"30000", "20000", 1, 65535},
        {"-1", "many", 1, 65535},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        setenv("FI_TCP_PORT_LOW_RANGE", cases[i].low, 1), setenv("FI_TCP_PORT_HIGH_RANGE", cases[i].high, 1);
        struct node *me = open_node((struct setup){0});
        CHECK(port_of(me->name) >= cases[i].least && port_of(me->name) <= cases[i].most);
        close_node(me);
    }
    setenv("FI_NET_PORT_LOW_RANGE", "24700", 1), setenv("FI_NET_PORT_HIGH_RANGE", "24750", 1);
    struct node *me = open_node((struct setup){.provider = "net"});
    CHECK(port_of(me->name) >= 24700 && port_of(me->name) <= 24750);
    close_node(me);
}

SCENARIO(the_providers_of_old_job_scripts_carry_traffic) {
    const char *names[] = {"sockets", "net", "net;ofi_rxm", "udp;ofi_rxd"};
    /* These aliases have variables of their own. */
    setenv("FI_TCP_IFACE", "eth99", 1), setenv("FI_SOCKETS_IFACE", "lo", 1), setenv("FI_SOCKETS_PE_WAITTIME", "0", 1);
    for (size_t i = 0; i < COUNT(names); i++) {
        struct setup setup = {.provider = names[i]};
        setenv("FI_PROVIDER", names[i], 1);
        struct node *me = open_node(setup);
        struct peer peer = start(me, echo, setup);
        CHECK(!strcmp(me->info->fabric_attr->prov_name, names[i]));
        EXPECT(me->info->domain_attr->data_progress, i ? FI_PROGRESS_MANUAL : FI_PROGRESS_AUTO);
        check_echo(me, &peer, 8), check_echo(me, &peer, LARGE);
        tell(&peer), finish(me, &peer), close_node(me);
    }
}

SCENARIO(a_send_after_a_read_is_not_said_to_be_ordered_unasked) {
    struct fi_info *hints = hints_for((struct setup){0}), *info;
    /* All that MPICH, Open MPI and Intel MPI ask for, and all that libfabric's tcp offers. */
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = 0xffull << 32 | (0x1ff & ~FI_ORDER_SAR);
    MUST(fi_getinfo(API, NULL, NULL, 0, hints, &info));
    CHECK(!((info->tx_attr->msg_order | info->rx_attr->msg_order) & FI_ORDER_SAR));
    fi_freeinfo(info), fi_freeinfo(hints);
}
