/* What a forked child can do, whatever its parent's other threads were doing. */
#include "harness.h"
#include <pthread.h>

static void close_inherited(struct node *node, struct fid_mr *mr) { MUST(fi_close(&mr->fid)), close_node(node); }

static struct node *inherited;
static struct fid_mr *inherited_mr;
static struct peer *partner;

static void carry_on_as_a_daemon(struct node *none, struct peer *parent) {
    struct op op = {0};
    struct fi_cq_tagged_entry entry;
    EXPECT(fi_tsend(inherited->ep, "hello", 5, NULL, partner->addr, ECHO_TAG, &op), -FI_EOPBADSTATE);
    EXPECT(fi_tinject(inherited->ep, "hello", 5, partner->addr, ECHO_TAG), -FI_EOPBADSTATE);
    EXPECT(fi_trecv(inherited->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, &op), -FI_EOPBADSTATE);
    /* A receive from before the fork is not waited for in vain. */
    EXPECT(fi_cq_sread(inherited->cq, &entry, 1, NULL, -1), -FI_EOPBADSTATE);
    close_inherited(inherited, inherited_mr), (void)none, (void)parent;
}

SCENARIO(a_child_gets_errors_from_its_parents_endpoint_and_leaves_it_unharmed) {
    for (int automatic = 0; automatic < 2; automatic++) {
        inherited = open_node((struct setup){.wait = FI_WAIT_FD, .progress = automatic ? FI_PROGRESS_AUTO : 0});
        inherited_mr = expose(inherited, pages(8), 8, FI_REMOTE_READ, &(struct window){0});
        struct peer peer = start(inherited, echo, (struct setup){0});
        check_echo(inherited, partner = &peer, 8);
        struct peer child = start(NULL, carry_on_as_a_daemon, (struct setup){0});
        finish(NULL, &child);
        check_echo(inherited, &peer, 8), check_echo(inherited, &peer, MIB);
        tell(&peer), finish(inherited, &peer), close_inherited(inherited, inherited_mr);
    }
}

static void use_the_parents_domain(struct node *none, struct peer *parent) {
    struct op op = {0};
    uint64_t key = fi_mr_key(inherited_mr);
    CHECK(!fi_close(&inherited->ep->fid) && !fi_close(&inherited_mr->fid));
    inherited->ep = add_endpoint(inherited, inherited->name);
    MUST(fi_read(inherited->ep, pages(8), 8, NULL, insert(inherited, inherited->name), 0, key, &op));
    EXPECT(await(inherited, &op), FI_EKEYREJECTED);
    close_node(inherited), (void)none, (void)parent;
}

SCENARIO(a_child_opens_its_own_endpoint_on_its_parents_domain) {
    inherited = open_node((struct setup){0});
    inherited_mr = expose(inherited, pages(8), 8, FI_REMOTE_READ, &(struct window){0});
    struct peer child = start(NULL, use_the_parents_domain, (struct setup){0});
    finish(NULL, &child), close_inherited(inherited, inherited_mr);
}

static _Atomic bool stop;

static void *keep_busy(void *task) {
    fi_addr_t self = insert(inherited, inherited->name);
    while (!stop) {
        struct fi_param *parameters;
        int count;
        if (task == (void *)0) {
            fi_tinject(inherited->ep, NULL, 0, self, 1), fi_trecv(inherited->ep, NULL, 0, NULL, self, 1, 0, NULL);
            fi_cq_read(inherited->cq, (struct fi_cq_tagged_entry[4]){0}, 4);
        } else if (task == (void *)1) {
            /* A line for the log, which withholds nearly all of them. */
            fi_av_open(inherited->domain, NULL, NULL, NULL);
            if (!fi_getparams(&parameters, &count)) fi_freeparams(parameters);
        } else {
            close_node(open_node((struct setup){0}));
        }
    }
    return NULL;
}

static void start_afresh(struct node *none, struct peer *parent) {
    struct fi_param *parameters;
    struct node *me = open_node((struct setup){0});
    CHECK(fi_av_open(me->domain, NULL, NULL, NULL) == -FI_EINVAL && !fi_getparams(&parameters, &(int){0}));
    send_now(me, insert(me, me->name), NULL, 0, 1);
    close_node(me), close_inherited(inherited, inherited_mr), (void)none, (void)parent;
}

SCENARIO(fork_beside_threads_in_the_library_leaves_a_child_that_works) {
    setenv("FI_LOG_LEVEL", "warn", 1), paths = "shm";
    inherited = open_node((struct setup){.threading = FI_THREAD_SAFE});
    inherited_mr = expose(inherited, pages(8), 8, FI_REMOTE_READ, &(struct window){0});
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT(threads); i++) MUST(pthread_create(&threads[i], NULL, keep_busy, (void *)i));
    for (int round = 0; round < 100; round++) {
        struct peer child = start(NULL, start_afresh, (struct setup){0});
        finish(NULL, &child);
    }
    stop = true;
    for (size_t i = 0; i < COUNT(threads); i++) MUST(pthread_join(threads[i], NULL));
    close_inherited(inherited, inherited_mr);
}
