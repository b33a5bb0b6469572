/* Triggered operations, and the deferred work queue. */
#include "harness.h"
#include <rdma/fi_trigger.h>

#define TRIGGERS ((struct setup){.more_caps = FI_TRIGGER, .counters = true, .cold = true})

static struct fid_cntr *new_counter(struct node *me) {
    struct fid_cntr *counter;
    return MUST(fi_cntr_open(me->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL)), counter;
}

/* The queue is read by hand, since such a context is no `struct op`. Returns the entry's error. */
static int next_entry(struct node *me, void *context) {
    struct fi_cq_err_entry entry = {0};
    long count;
    for (double limit = now() + patience; (count = fi_cq_read(me->cq, &entry, 1)) == -FI_EAGAIN;) CHECK(now() < limit);
    if (count != 1) EXPECT(fi_cq_readerr(me->cq, &entry, 0), 1);
    return CHECK(entry.op_context == context), entry.err;
}

static void expect_no_entry(struct node *me) {
    for (double end = now() + 0.02; now() < end;) EXPECT(fi_cq_read(me->cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
}

static struct fi_triggered_context when(struct fid_cntr *counter, size_t threshold) {
    return (struct fi_triggered_context){FI_TRIGGER_THRESHOLD, .trigger.threshold = {counter, threshold}};
}

static long send_when(struct node *me, fi_addr_t to, const char *letter, struct fi_triggered_context *context) {
    return fi_tsendmsg(me->ep, &(struct fi_msg_tagged){&(struct iovec){(void *)letter, 1}, NULL, 1, to, 1, 0, context, 0}, FI_TRIGGER);
}

static void spells_abcd(struct node *me, struct peer *parent) {
    for (char letter = 'a', got; letter <= 'd'; letter++) receive_now(me, parent->addr, &got, 1, 1), EXPECT(got, letter);
    hear(me, parent);
}

SCENARIO(triggered_sends_leave_in_the_order_of_their_thresholds) {
    may_be_relayed("it sends a few letters");
    struct node *me = open_node(TRIGGERS);
    struct peer peer = start(me, spells_abcd, TRIGGERS);
    struct fid_cntr *trigger = new_counter(me);
    struct fi_triggered_context contexts[] = {when(trigger, 5), when(trigger, 2), when(trigger, 5), when(trigger, 3)};
    /* A buffer is read only when its time comes. */
    char letters[] = "????";
    for (int i = 0; i < 4; i++) MUST(send_when(me, peer.addr, &letters[i], &contexts[i]));
    MUST(fi_cntr_add(trigger, 1)), MUST(fi_cntr_adderr(trigger, 9)), expect_no_entry(me);
    memcpy(letters, "cadb", 4), MUST(fi_cntr_add(trigger, 4));
    for (int i = 0; i < 4; i++) MUST(next_entry(me, &contexts[(int[]){1, 3, 0, 2}[i]]));
    EXPECT(fi_cntr_read(me->local), 4);
    tell(&peer), finish(me, &peer), MUST(fi_close(&trigger->fid)), close_node(me);
}

SCENARIO(a_triggered_operation_ends_once_however_it_goes) {
    may_be_relayed("it sends nothing");
    struct node *me = open_node(TRIGGERS), other = *me;
    struct fid_cntr *trigger = new_counter(me);
    fi_addr_t self = insert(me, me->name);
    struct fi_triggered_context cancelled = when(trigger, 1), misaddressed = when(trigger, 1), discarded = when(trigger, 2);
    other.ep = add_endpoint(me, other.name);
    EXPECT(send_when(me, self, "a", NULL), -FI_EINVAL);
    EXPECT(fi_sendmsg(me->ep, &(struct fi_msg){.addr = self, .context = &cancelled}, FI_TRIGGER | FI_INJECT), -FI_EBADFLAGS);
    MUST(send_when(me, self, "a", &cancelled)), MUST(send_when(me, 77, "b", &misaddressed)), MUST(send_when(&other, self, "c", &discarded));
    MUST(fi_cancel(&other.ep->fid, &cancelled)), expect_no_entry(me);
    MUST(fi_cancel(&me->ep->fid, &cancelled)), EXPECT(next_entry(me, &cancelled), FI_ECANCELED);
    MUST(fi_cntr_add(trigger, 1)), EXPECT(next_entry(me, &misaddressed), FI_EINVAL);
    EXPECT(fi_cntr_readerr(me->local), 2);
    EXPECT(fi_close(&trigger->fid), -FI_EBUSY), MUST(fi_close(&other.ep->fid));
    MUST(fi_cntr_add(trigger, 1)), expect_no_entry(me);
    MUST(fi_close(&trigger->fid)), close_node(me);

    me = open_node((struct setup){.counters = true}), cancelled = when(me->local, 0);
    EXPECT(send_when(me, insert(me, me->name), "a", &cancelled), -FI_EBADFLAGS);
    close_node(me);
}

SCENARIO(every_one_sided_call_can_wait_for_a_trigger) {
    may_be_relayed("it sends a few words");
    struct node *me = open_node(TRIGGERS);
    fi_addr_t self = insert(me, me->name);
    uint64_t target = 0, five = 5, six = 6, results[3] = {0};
    struct window at;
    struct fid_mr *region = expose(me, &target, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, &at);
    struct fid_cntr *trigger = new_counter(me);
    struct fid_ep *later = NULL;
    MUST(fi_ep_alias(me->ep, &later, FI_TRANSMIT | FI_TRIGGER));
    /* The first waits for the program, and each of the rest for the one before. */
    struct fi_triggered_context c[] = {when(trigger, 1), when(me->local, 1), when(me->local, 2), when(me->local, 3), when(me->local, 4)};
    MUST(fi_read(later, &results[2], 8, NULL, self, at.base, at.key, &c[4]));
    MUST(fi_compare_atomic(later, &five, 1, NULL, &(uint64_t){16}, NULL, &results[1], NULL, self, at.base, at.key, FI_UINT64, FI_CSWAP, &c[3]));
    MUST(fi_fetch_atomic(later, &five, 1, NULL, &results[0], NULL, self, at.base, at.key, FI_UINT64, FI_SUM, &c[2]));
    MUST(fi_atomicv(later, &(struct fi_ioc){&five, 1}, NULL, 1, self, at.base, at.key, FI_UINT64, FI_SUM, &c[1]));
    MUST(fi_write(later, &six, 8, NULL, self, at.base, at.key, &c[0]));
    MUST(fi_close(&later->fid));
    expect_no_entry(me), EXPECT(target, 0), MUST(fi_cntr_set(trigger, 1));
    for (size_t i = 0; i < COUNT(c); i++) MUST(next_entry(me, &c[i]));
    CHECK(results[0] == 11 && results[1] == 16 && results[2] == 5);
    MUST(fi_close(&region->fid)), MUST(fi_close(&trigger->fid)), close_node(me);
}

static int queue_work(struct node *me, struct fi_deferred_work *work) { return fi_control(&me->domain->fid, FI_QUEUE_WORK, work); }

/* Queues the echo of one long message, and then makes no call until its parent has had that. */
static void echoes_without_calls(struct node *me, struct peer *parent) {
    struct fid_cntr *steps = new_counter(me);
    struct fi_op_tagged op = {me->ep, {&(struct iovec){pages(LARGE), LARGE}, NULL, 1, parent->addr, ECHO_TAG, 0, NULL, 0}, 0};
    struct fi_deferred_work work = {.triggering_cntr = steps, .completion_cntr = steps, .op_type = FI_OP_TRECV, .op.tagged = &op};
    MUST(queue_work(me, &work));
    work.threshold = 1, work.op_type = FI_OP_TSEND;
    MUST(queue_work(me, &work));
    tell(parent), hear(NULL, parent);
    MUST(fi_cntr_wait(steps, 2, patience * 1000));
    /* The endpoint's own queue and counters hear nothing of it. */
    expect_no_entry(me), CHECK(!fi_cntr_read(me->local) && !fi_cntr_read(me->remote));
    MUST(fi_close(&steps->fid));
}

SCENARIO(deferred_work_goes_on_while_its_program_is_away) {
    struct node *me = open_node(TRIGGERS);
    struct peer peer = start(me, echoes_without_calls, TRIGGERS);
    hear(me, &peer), check_echo(me, &peer, LARGE);
    tell(&peer), finish(me, &peer), close_node(me);
}

SCENARIO(deferred_work_counts_reports_and_can_be_taken_back) {
    may_be_relayed("it sends a few words");
    progress_only_in_calls();
    struct node *me = open_node(TRIGGERS);
    fi_addr_t self = insert(me, me->name);
    struct fid_cntr *trigger = new_counter(me), *done = new_counter(me), *changed = new_counter(me);
    struct fi_op_cntr set = {changed, 7}, add = {changed, 100};
    struct fi_deferred_work setting = {.threshold = 2, .triggering_cntr = trigger, .op_type = FI_OP_CNTR_SET, .op.cntr = &set};
    struct fi_deferred_work adding = {.threshold = 2, .triggering_cntr = trigger, .op_type = FI_OP_CNTR_ADD, .op.cntr = &add}, other = adding;
    MUST(queue_work(me, &setting)), MUST(queue_work(me, &adding)), MUST(queue_work(me, &other));
    MUST(fi_control(&me->domain->fid, FI_CANCEL_WORK, &other)), EXPECT(fi_control(&me->domain->fid, FI_CANCEL_WORK, &other), -FI_ENOENT);
    /* Here errors count too. */
    MUST(fi_cntr_add(trigger, 1)), EXPECT(fi_cntr_read(changed), 0), MUST(fi_cntr_adderr(trigger, 1));
    MUST(fi_cntr_wait(changed, 107, patience * 1000)), EXPECT(fi_cntr_read(changed), 107);

    adding.threshold = other.threshold = 3, other.triggering_cntr = me->remote, other.threshold = 1;
    MUST(queue_work(me, &adding)), MUST(queue_work(me, &other));
    MUST(fi_control(&me->domain->fid, FI_FLUSH_WORK, &adding)), MUST(fi_cntr_add(trigger, 1));
    /* The counter that is waited on has no endpoint, and must make the progress of its trigger's. */
    struct op got = {0}, sent = {0};
    MUST(fi_recv(me->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &got));
    struct fi_op_msg send = {me->ep, {.addr = self, .context = &sent}, FI_COMPLETION};
    MUST(queue_work(me, &(struct fi_deferred_work){.triggering_cntr = trigger, .completion_cntr = done, .op_type = FI_OP_SEND, .op.msg = &send}));
    MUST(fi_cntr_wait(changed, 207, patience * 1000)), EXPECT(fi_cntr_read(changed), 207);
    MUST(await(me, &sent)), MUST(await(me, &got));
    CHECK(fi_cntr_read(done) == 1 && fi_cntr_read(me->local) == 1);

    /* A failure is reported unasked, and work that has begun is cancelled as any operation is. */
    struct fi_op_msg receive = {me->ep, {.addr = FI_ADDR_UNSPEC, .context = &receive}, 0};
    MUST(queue_work(me, &(struct fi_deferred_work){.triggering_cntr = trigger, .completion_cntr = done, .op_type = FI_OP_RECV, .op.msg = &receive}));
    MUST(fi_cancel(&me->ep->fid, &receive)), EXPECT(next_entry(me, &receive), FI_ECANCELED);
    CHECK(fi_cntr_readerr(done) == 1 && !fi_cntr_readerr(me->remote));

    adding.threshold = 9, MUST(queue_work(me, &adding)), MUST(fi_control(&me->domain->fid, FI_FLUSH_WORK, NULL));
    MUST(fi_cntr_set(trigger, 9)), EXPECT(fi_cntr_read(changed), 207);
    adding.completion_cntr = done, EXPECT(queue_work(me, &adding), -FI_EINVAL);
    MUST(fi_close(&trigger->fid)), MUST(fi_close(&done->fid)), MUST(fi_close(&changed->fid)), close_node(me);
}

SCENARIO(work_that_has_been_due_starts_in_order_whatever_its_kind) {
    may_be_relayed("it sends a few letters");
    struct node *me = open_node(TRIGGERS);
    fi_addr_t self = insert(me, me->name);
    struct fid_cntr *first = new_counter(me), *pulsed = new_counter(me), *done = new_counter(me);
    struct fid_ep *bare;
    MUST(fi_endpoint(me->domain, me->info, &bare, NULL)), MUST(fi_ep_bind(bare, &me->av->fid, 0)), MUST(fi_enable(bare));
    /* One counter rises and falls again, and the other has both kinds of work. The sender has no queue. */
    struct fi_op_cntr rise = {pulsed, 1}, fall = {pulsed, 0};
    struct fi_op_tagged a = {bare, {&(struct iovec){"a", 1}, NULL, 1, self, 1, 0, NULL, 0}, 0}, c = a;
    struct fi_triggered_context b = when(first, 2);
    c.msg.msg_iov = &(struct iovec){"c", 1};
    MUST(queue_work(me, &(struct fi_deferred_work){.threshold = 1, .triggering_cntr = pulsed, .completion_cntr = done, .op_type = FI_OP_TSEND, .op.tagged = &c}));
    MUST(queue_work(me, &(struct fi_deferred_work){.threshold = 3, .triggering_cntr = first, .op_type = FI_OP_CNTR_ADD, .op.cntr = &rise}));
    MUST(queue_work(me, &(struct fi_deferred_work){.threshold = 4, .triggering_cntr = first, .op_type = FI_OP_CNTR_SET, .op.cntr = &fall}));
    MUST(send_when(as_node(me, bare), self, "b", &b));
    MUST(queue_work(me, &(struct fi_deferred_work){.threshold = 1, .triggering_cntr = first, .completion_cntr = done, .op_type = FI_OP_TSEND, .op.tagged = &a}));
    MUST(fi_cntr_add(first, 4));
    for (char letter = 'a'; letter <= 'c'; letter++) {
        struct op op = {0};
        char got;
        MUST(fi_trecv(me->ep, &got, 1, NULL, FI_ADDR_UNSPEC, 1, 0, &op));
        UNTIL(me, (fi_cntr_read(done), op.endings)), EXPECT(got, letter);
    }
    UNTIL(me, fi_cntr_read(done) == 2), MUST(fi_close(&bare->fid));
    MUST(fi_close(&first->fid)), MUST(fi_close(&pulsed->fid)), MUST(fi_close(&done->fid)), close_node(me);
}

SCENARIO(closing_a_context_does_not_count_its_deferred_work) {
    struct node *me = open_node(TRIGGERS);
    struct fid_cntr *done = new_counter(me);
    struct fid_ep *whole, *rx;
    MUST(fi_scalable_ep(me->domain, me->info, &whole, NULL)), MUST(fi_scalable_ep_bind(whole, &me->av->fid, 0));
    MUST(fi_rx_context(whole, 0, NULL, &rx, NULL)), MUST(fi_enable(rx));
    struct fi_op_msg receive = {rx, {.addr = FI_ADDR_UNSPEC}, 0};
    MUST(queue_work(me, &(struct fi_deferred_work){.triggering_cntr = done, .completion_cntr = done, .op_type = FI_OP_RECV, .op.msg = &receive}));
    MUST(fi_close(&rx->fid)), CHECK(!fi_cntr_read(done) && !fi_cntr_readerr(done));
    MUST(fi_close(&whole->fid)), MUST(fi_close(&done->fid)), close_node(me);
}
