"""The block cases of bench/one-sided, on NIXL's UCX back end. Each figure is a line, in nanoseconds.

Its arguments are whether NIXL has its progress thread, and UCX's mode of handling errors.
"""

import os
import sys
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

BLOCK = 32 << 10
POOL_BLOCKS = 100_000


def open_agent(is_leader: bool) -> tuple[Any, Any]:
    import numpy  # type: ignore[import-not-found]
    from nixl_cu12 import nixl_agent, nixl_agent_config  # type: ignore[import-not-found]

    config = nixl_agent_config(enable_prog_thread=sys.argv[1] == "thread", backends=[])
    agent = nixl_agent("leader" if is_leader else "follower", config)
    agent.create_backend("UCX", {"ucx_error_handling_mode": sys.argv[2]})
    # Each of the follower's blocks is full of its number.
    pool = numpy.empty((POOL_BLOCKS, BLOCK // 8), numpy.uint64)
    pool[:] = numpy.arange(POOL_BLOCKS, dtype=numpy.uint64)[:, None] * (not is_leader)
    agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
    return agent, pool


def follow(leader: Connection) -> None:
    agent, pool = open_agent(is_leader=False)
    leader.send((agent.get_agent_metadata(), pool.ctypes.data))
    agent.add_remote_agent(leader.recv())
    while not leader.poll(None if sys.argv[1] == "thread" else 0):
        for _ in range(1000):
            agent.get_new_notifs()


def lead(follower: Connection) -> None:
    agent, pool = open_agent(is_leader=True)
    metadata, base = follower.recv()
    follower.send(agent.get_agent_metadata())
    name = agent.add_remote_agent(metadata)
    for count, batches in [(1000, 41), (100_000, 3)]:
        ours, theirs = ([index * factor % POOL_BLOCKS for index in range(count)] for factor in (7919, 104_729))
        lists = [(pool.ctypes.data, ours), (base, theirs)]
        descriptors = [agent.get_xfer_descs([(start + n * BLOCK, BLOCK, 0) for n in numbers], "DRAM") for start, numbers in lists]
        transfer, times = agent.initialize_xfer("READ", *descriptors, name), []
        for _ in range(batches + 1):
            begun, state = time.perf_counter_ns(), agent.transfer(transfer)
            while state == "PROC":
                state = agent.check_xfer_state(transfer)
            times.append(time.perf_counter_ns() - begun)
            if state != "DONE":
                sys.exit("blocks_nixl: a transfer failed")
        if pool[ours, -1].tolist() != theirs:
            sys.exit("blocks_nixl: a wrong block")
        print(f"read-{count} {median(times[1:])}", flush=True)
        transfer.release()


def main() -> None:
    ends, is_leader = Pipe(), os.fork() != 0
    ends[is_leader].close()
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[not is_leader]])
    (lead if is_leader else follow)(ends[not is_leader])
    ends[not is_leader].close()
    os._exit(os.wait()[1] != 0 if is_leader else 0)


if __name__ == "__main__":
    main()
