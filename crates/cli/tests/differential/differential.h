/* Makes the legal calls that a seed draws, on any libfabric's `tcp` provider, and prints what came of them.
 *
 * Usage: differential SEED. A result is a step, a topic and a value, between tabs. A line with # describes a step.
 * Neither the calls nor the results may depend on timing, and the calls may not depend on any result, so that two
 * libraries' traces can be compared line by line. All endpoints are in one thread, on loopback. */
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Stock's limits, which are the lower. */
enum { KIB = 1024, INJECT_MAX = 128, IOV_MAX_COUNT = 4 };

/* trace.c */

void seed_draws(uint64_t seed);
uint64_t draw(uint64_t bound);
bool chance(unsigned percent);
#define ONE_OF(...) ({ const uint64_t all_[] = {__VA_ARGS__}; all_[draw(COUNT(all_))]; })
/* Usually next to a size at which some library changes its protocol. */
size_t draw_size(size_t most);

/* Starts a step, to which the results that follow belong. */
void step(const char *format, ...) __attribute__((format(printf, 1, 2)));
void result(const char *topic, const char *field, const char *format, ...) __attribute__((format(printf, 3, 4)));
/* A call's return value, or an error number. */
void result_code(const char *topic, const char *field, long code);
const char *flag_names(uint64_t flags);
uint64_t checksum(const void *bytes, size_t length);
_Noreturn void give_up(const char *what, long code);
#define MUST(call) ({ long code_ = (call); if (code_) give_up(#call, code_); })

/* nodes.c */

enum { NODES_MAX = 3, COUNTERS = 6 };
enum side { TX, RX };

struct node {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_eq *eq;
    /* Receives are posted to `receives`, which is the endpoint or its shared context. */
    struct fid_ep *ep, *receives;
    /* By side. They may be one queue. */
    struct fid_cq *cqs[2];
    bool selective[2];
    enum fi_cq_format format;
    bool may_block;
    struct fid_cntr *counters[COUNTERS];
    struct sockaddr_in name;
    fi_addr_t addresses[NODES_MAX];
};

extern struct node nodes[NODES_MAX];
extern size_t node_count;
extern struct fi_info *info;
/* What was asked for, which both libraries must grant. */
extern uint64_t caps, default_flags[2];
extern bool connected, shares_receives;

uint32_t draw_version(void);
struct fi_info *tcp_hints(enum fi_ep_type type);
void open_nodes(void);
void close_nodes(void);
/* Any node that `node` can reach. */
struct node *draw_peer(const struct node *node);
fi_addr_t address_of(const struct node *peer, const struct node *at);
/* Libraries count cancels and discards differently, so a round with either has other topics. */
extern bool round_cancels, round_discards;
void trace_counters(void);

/* operations.c */

enum { ENTRIES_MAX = 16 };

struct entry {
    struct fi_cq_err_entry fields;
    fi_addr_t source;
    bool on_transmit_queue;
};

struct op {
    struct fi_context2 context;
    struct node *node;
    enum side side;
    const char *topic;
    char call[160];
    /* The segments lie in `memory` in reverse, with gaps. */
    unsigned char *memory;
    size_t length, span, segments;
    struct iovec iov[IOV_MAX_COUNT];
    /* What the round waits for: so many entries, and so many bytes in the buffer. */
    size_t entries_due, bytes_due;
    bool multi;
    struct entry entries[ENTRIES_MAX];
    size_t entry_count;
};

/* Its buffer holds zeros, and lasts until the end of the round. */
struct op *new_op(struct node *node, enum side side, const char *topic, size_t length, size_t segments);
/* Draws bytes, none of which is zero. */
void fill(void *bytes, size_t length);
void fill_op(struct op *op);
/* Whether an operation with these flags has an entry when it succeeds. */
bool is_reported(const struct op *op, uint64_t flags);
/* Flags for a call that takes them. */
uint64_t draw_transmit_flags(size_t length);
/* Where the entries with no context go, until the end of the round. */
void catch_remote_entries(struct op *op);

#ifndef PATIENCE
#define PATIENCE 60
#endif
void pump(void);
double now(void);
#define UNTIL(condition) \
    for (double limit_ = now() + PATIENCE; !(condition); pump()) \
        if (now() > limit_) give_up("waiting for " #condition, 0)
#define POST(call) ({ long posted_; UNTIL((posted_ = (call)) != -FI_EAGAIN); if (posted_) give_up(#call, posted_); })

void await(struct op *op);
/* Returns once all that `from` has sent to `to` has reached it. Without FI_TAGGED no message may be unmatched. */
void flush(struct node *from, struct node *to);
/* Waits for the round's operations, all of which were with `hub`, and traces them. */
void end_round(struct node *hub);

/* The rounds. Each leaves no operation open and no message waiting. */

void hints_round(void);
void message_round(bool tagged);
void multi_receive_round(void);
void rma_round(void);
void control_round(void);
void reinsertion_round(void);
/* Calls that only some libraries take, after which their states differ. */
void last_round(void);
