// The suite `oneccl`: forks as many ranks as its argument says, and checks every word that oneCCL's collectives deliver.
// Rank 0 prints "right: CASE" or "wrong: CASE" for each.
#include <oneapi/ccl.hpp>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

// The library's CPU build expects these from Intel's compiler and profiler. A null hook is not called.
extern "C" {
void *_intel_fast_memcpy(void *to, const void *from, size_t size) { return memcpy(to, from, size); }
void *_intel_fast_memset(void *to, int byte, size_t size) { return memset(to, byte, size); }
void *__itt_domain_create_ptr__3_0, *__itt_string_handle_create_ptr__3_0, *__itt_thread_set_name_ptr__3_0;
void *__itt_task_begin_ptr__3_0, *__itt_task_end_ptr__3_0, *__itt_metadata_add_ptr__3_0;
void *__itt_event_create_ptr__3_0, *__itt_event_start_ptr__3_0, *__itt_event_end_ptr__3_0;
}

using Words = std::vector<uint32_t>;
constexpr auto WORD = ccl::datatype::uint32;

// The ranks agree on a verdict without the library under test.
struct Shared {
    pthread_barrier_t barrier;
    ccl::kvs::address_type address;
    std::atomic<int> wrong;
};

static int ranks, rank;
static uint32_t turn;

// Part of what `owner` contributes. It differs for each rank, place and call.
static Words words_of(int owner, size_t first, size_t count) {
    Words words(count);
    for (size_t i = 0; i < count; i++) words[i] = (first + i + 1) * 2654435761u + (owner + 1) * 40503u + turn * 7919u;
    return words;
}

static Words sums(size_t first, size_t count) {
    Words total(count);
    for (int owner = 0; owner < ranks; owner++) {
        Words words = words_of(owner, first, count);
        for (size_t i = 0; i < count; i++) total[i] += words[i];
    }
    return total;
}

static void append(Words &to, const Words &more) { to.insert(to.end(), more.begin(), more.end()); }

static bool allreduce(const ccl::communicator &world, size_t count) {
    Words sent = words_of(rank, 0, count), got(count);
    ccl::allreduce(sent.data(), got.data(), count, WORD, ccl::reduction::sum, world).wait();
    return got == sums(0, count);
}

static bool alltoall(const ccl::communicator &world, size_t count) {
    Words sent = words_of(rank, 0, count * ranks), got(count * ranks), expected;
    for (int owner = 0; owner < ranks; owner++) append(expected, words_of(owner, rank * count, count));
    ccl::alltoall(sent.data(), got.data(), count, WORD, world).wait();
    return got == expected;
}

static bool allgatherv(const ccl::communicator &world, size_t least) {
    std::vector<size_t> counts;
    Words expected;
    for (int owner = 0; owner < ranks; owner++) {
        counts.push_back(least + 3 * owner);
        append(expected, words_of(owner, 0, counts.back()));
    }
    Words sent = words_of(rank, 0, counts[rank]), got(expected.size());
    ccl::allgatherv(sent.data(), sent.size(), got.data(), counts, WORD, world).wait();
    return got == expected;
}

static bool broadcast(const ccl::communicator &world, size_t count) {
    int root = turn % ranks;
    Words got = words_of(rank, 0, count);
    ccl::broadcast(got.data(), count, WORD, root, world).wait();
    return got == words_of(root, 0, count);
}

static bool reduce_scatter(const ccl::communicator &world, size_t count) {
    Words sent = words_of(rank, 0, count * ranks), got(count);
    ccl::reduce_scatter(sent.data(), got.data(), count, WORD, ccl::reduction::sum, world).wait();
    return got == sums(rank * count, count);
}

static const struct {
    const char *name;
    bool (*is_right)(const ccl::communicator &, size_t);
} COLLECTIVES[] = {
    {"allreduce", allreduce}, {"alltoall", alltoall},             {"allgatherv", allgatherv},
    {"broadcast", broadcast}, {"reduce-scatter", reduce_scatter},
};

static void take_part(Shared &shared) {
    ccl::init();
    auto store = rank == 0 ? ccl::create_main_kvs() : nullptr;
    if (rank == 0) shared.address = store->get_address();
    pthread_barrier_wait(&shared.barrier);
    auto world = ccl::create_communicator(ranks, rank, rank == 0 ? store : ccl::create_kvs(shared.address));
    for (auto &collective : COLLECTIVES) {
        for (size_t count : {1, 257, 4099, 65537, 524288}) {
            for (int repeat = 0; repeat < 3; repeat++, turn++) shared.wrong += !collective.is_right(world, count);
            pthread_barrier_wait(&shared.barrier);
            if (rank == 0) printf("%s: %s of %zu words\n", shared.wrong.exchange(0) ? "wrong" : "right", collective.name, count);
            fflush(stdout);
            pthread_barrier_wait(&shared.barrier);
        }
    }
}

int main(int argc, char **argv) {
    ranks = argc == 2 ? atoi(argv[1]) : 0;
    void *page = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (ranks < 2 || page == MAP_FAILED) return 2;
    Shared &shared = *new (page) Shared();
    pthread_barrierattr_t between_processes;
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared.barrier, &between_processes, ranks);
    setenv("CCL_PROCESS_LAUNCHER", "none", 1);
    setenv("CCL_LOCAL_SIZE", argv[1], 1);
    for (rank = 0; rank < ranks; rank++) {
        if (fork() == 0) {
            setenv("CCL_LOCAL_RANK", std::to_string(rank).c_str(), 1);
            take_part(shared);
            return 0;
        }
    }
    for (int left = ranks, status; left > 0; left--)
        if (wait(&status) < 0 || status != 0) return 1;
}
