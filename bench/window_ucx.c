/* The window cases of bench/one-sided, on memory that UCX has allocated in another process. Each figure is a line, in nanoseconds. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { ROUNDS = 1000000, BATCHES = 7 };

#define MUST(condition) do { if (!(condition)) fprintf(stderr, "window_ucx: %s\n", #condition), _exit(1); } while (0)

static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_rkey_h key;
static struct { char address[2048], key[1024]; uint64_t base; } card;
static const ucp_request_param_t plain;

static inline void finish(ucs_status_ptr_t request) {
    if (!request) return;
    MUST(!UCS_PTR_IS_ERR(request));
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    ucp_request_free(request);
}

static void put(void) {
    for (uint64_t round = 0; round < ROUNDS; round++) {
        finish(ucp_put_nbx(ep, &round, sizeof round, card.base, key, &plain));
        finish(ucp_ep_flush_nbx(ep, &plain));
    }
}

static void put_unflushed(void) {
    for (uint64_t round = 0; round < ROUNDS; round++) finish(ucp_put_nbx(ep, &round, sizeof round, card.base, key, &plain));
    finish(ucp_ep_flush_nbx(ep, &plain));
}

static void fetch_add(void) {
    static uint64_t sum;
    uint64_t one = 1, old;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(8), .reply_buffer = &old};
    for (int round = 0; round < ROUNDS; round++) {
        finish(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, card.base + 8, key, &param));
        MUST(old == sum++);
    }
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The first batch is not counted. */
static void measure(const char *name, void (*batch)(void)) {
    double times[BATCHES + 1];
    for (int i = 0; i <= BATCHES; i++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start), batch(), clock_gettime(CLOCK_MONOTONIC, &end);
        times[i] = ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / ROUNDS;
    }
    qsort(times + 1, BATCHES, sizeof *times, ascending);
    printf("%s %.1f\n", name, times[1 + BATCHES / 2]);
}

static void own(ucp_context_h context, int channel) {
    ucp_mem_h memory;
    ucp_mem_map_params_t wanted = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = 16, .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t given = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_address_t *address;
    void *packed;
    size_t address_length, key_length;
    MUST(!ucp_mem_map(context, &wanted, &memory) && !ucp_mem_query(memory, &given));
    MUST(!ucp_worker_get_address(worker, &address, &address_length) && address_length <= sizeof card.address);
    MUST(!ucp_rkey_pack(context, memory, &packed, &key_length) && key_length <= sizeof card.key);
    volatile uint64_t *words = memset(given.address, 0, 16);
    memcpy(card.address, address, address_length), memcpy(card.key, packed, key_length), card.base = (uintptr_t)words;
    MUST(write(channel, &card, sizeof card) == sizeof card);
    for (char done; recv(channel, &done, 1, MSG_DONTWAIT) < 0;) ucp_worker_progress(worker);
    MUST(words[0] == ROUNDS - 1 && words[1] == (BATCHES + 1ull) * ROUNDS);
}

int main(void) {
    int pair[2], status;
    MUST(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    int leader = fork() != 0;
    close(pair[!leader]);
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(!leader, &core);
    sched_setaffinity(0, sizeof core, &core);

    ucp_context_h context;
    ucp_config_t *config;
    MUST(!ucp_config_read(NULL, NULL, &config) && !ucp_config_modify(config, "TLS", "sm"));
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
    ucp_worker_params_t alone = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    MUST(!ucp_init(&features, config, &context) && !ucp_worker_create(context, &alone, &worker));
    if (!leader) own(context, pair[leader]), _exit(0);

    MUST(recv(pair[leader], &card, sizeof card, MSG_WAITALL) == sizeof card);
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)card.address};
    MUST(!ucp_ep_create(worker, &to, &ep) && !ucp_ep_rkey_unpack(ep, card.key, &key));
    measure("put", put), measure("put-unflushed", put_unflushed), measure("fetch-add", fetch_add);
    close(pair[leader]);
    MUST(wait(&status) > 0 && status == 0);
    return 0;
}
