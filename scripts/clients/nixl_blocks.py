"""The suite `nixl`: one process reads and writes lists of blocks in another's pool, through NIXL's libfabric back end.

Its argument is `thread` for NIXL's progress thread, or `polling`. It prints "right: CASE" or "wrong: CASE" for each transfer.
"""

import os
import random
import sys
from ctypes import addressof, c_char
from dataclasses import dataclass
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection


@dataclass
class Case:
    operation: str
    count: int
    size: int

    def __str__(self) -> str:
        return f"{self.operation.lower()} of {self.count} blocks of {self.size} bytes"

    def pool(self, side: str) -> bytes:
        """What that side holds beforehand. Half of it is not transferred, and must stay as it is."""
        return random.Random(f"{self} {side}").randbytes(2 * self.count * self.size)

    def offsets(self, side: str) -> list[int]:
        return random.Random(f"{side} {self}").sample(range(0, 2 * self.count * self.size, self.size), self.count)

    def expected(self, side: str) -> bytearray:
        source, destination = ("target", "initiator") if self.operation == "READ" else ("initiator", "target")
        pool = bytearray(self.pool(side))
        if side == destination:
            data = self.pool(source)
            for to, start in zip(self.offsets(destination), self.offsets(source), strict=True):
                pool[to : to + self.size] = data[start : start + self.size]
        return pool


LISTS = [(1, 1), (3000, 24), (500, 4099), (200, 32 << 10), (7, (1 << 20) + 1), (1, 8 << 20)]
CASES = [Case(operation, count, size) for count, size in LISTS for operation in ["READ", "WRITE"]]


class Side:
    def __init__(self, name: str, pipe: Connection) -> None:
        from nixl_cu12 import nixl_agent, nixl_agent_config  # type: ignore[import-not-found]

        self.name, self.pipe = name, pipe
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=sys.argv[1] == "thread", backends=["LIBFABRIC"]))
        self.pool = bytearray(max(2 * count * size for count, size in LISTS))
        self.base = addressof(c_char.from_buffer(self.pool))
        self.agent.register_memory([(self.base, len(self.pool), 0, "")], "DRAM")
        pipe.send((self.agent.get_agent_metadata(), self.base))
        metadata, self.peer_base = pipe.recv()
        self.peer = self.agent.add_remote_agent(metadata)

    def transfer(self, case: Case) -> bool:
        ours = [(self.base + offset, case.size, 0) for offset in case.offsets("initiator")]
        theirs = [(self.peer_base + offset, case.size, 0) for offset in case.offsets("target")]
        lists = [self.agent.get_xfer_descs(blocks, "DRAM") for blocks in (ours, theirs)]
        transfer = self.agent.initialize_xfer(case.operation, *lists, self.peer, str(case).encode())
        state = self.agent.transfer(transfer)
        while state == "PROC":
            state = self.agent.check_xfer_state(transfer)
        transfer.release()
        return bool(state == "DONE")

    def is_notified(self, case: Case) -> bool:
        while not (notifications := self.agent.get_new_notifs()):
            os.sched_yield()
        return bool(notifications == {"initiator": [str(case).encode()]})

    def agree(self, is_right: bool) -> bool:
        """Waits for the other side, which may still need this one's progress. Returns whether both said true."""
        self.pipe.send(is_right)
        while not self.pipe.poll(0.001):
            if self.name == "initiator":
                self.agent.get_new_notifs()
        return bool(self.pipe.recv()) and is_right


def take_part(name: str, pipe: Connection) -> None:
    side = Side(name, pipe)
    for case in CASES:
        expected = case.expected(name)
        side.pool[: len(expected)] = case.pool(name)
        side.agree(True)
        has_ended = side.transfer(case) if name == "initiator" else side.is_notified(case)
        # The notification is all that tells the target that a write has landed.
        is_right = side.agree(has_ended and side.pool.startswith(expected))
        if name == "initiator":
            print(f"{'right' if is_right else 'wrong'}: {case}", flush=True)


def main() -> int:
    sides = [Process(target=take_part, args=arguments) for arguments in zip(["initiator", "target"], Pipe(), strict=True)]
    for side in sides:
        side.start()
    for side in sides:
        side.join()
    return any(side.exitcode for side in sides)


if __name__ == "__main__":
    sys.exit(main())
