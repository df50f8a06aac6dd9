"""A bit of everything, for valgrind to watch: `memcheck_job.py DOUBLE FOLDER`. It imports little, for speed."""

import sys
import time
from pathlib import Path

from nccl_driver import Nccl, on_new_thread
from rig import Machine, torch_call


def main(machine, folder):
    for turn, detail in enumerate(["full", "light"]):
        with machine.recording(folder / str(turn), detail):
            on_new_thread(machine.c.double_flood, 1500, time.time_ns(), b"gemm")
            now = time.time_ns()
            machine.kernel(machine.call(), "_Z4gemmIfEvPT_")
            for copy in machine.c.double_memcpy, machine.c.double_peer_copy, machine.c.double_memset:
                copy(machine.call(41), 8, now, now + 20, 64)
            machine.c.double_event(machine.call(135), 8, 5, 1)
            machine.c.double_stream_wait(machine.call(147), 7, now, 5, 1)
            machine.c.double_range(1, now, now + 50, b"range")
            for is_on_thread in True, False:
                machine.c.double_overhead(is_on_thread, now, now + 60)
            machine.c.double_unknown(False)
            for abi in 3, 4, 5:
                nccl = Nccl(machine, abi)
                with torch_call("all_reduce", 4):
                    nccl.run(nccl.call("AllReduce", 1))
                on_new_thread(nccl.run, nccl.call("Send", 1))
                nccl.close()
            with torch_call("all_reduce", 4):
                machine.torch.torch_all_reduce(20, now)
            machine.torch.torch_wait(0, now)
            machine.step()


if __name__ == "__main__":
    main(Machine(Path(sys.argv[1])), Path(sys.argv[2]))
