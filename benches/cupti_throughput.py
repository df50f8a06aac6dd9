"""CPU time that marey's own threads spend from a CUPTI buffer to sealed Parquet, fed by the test double.

The double's thread, which stands for the job, is left out. The peer is pyarrow writing the same finished tables to
Parquet, which is only the last stage of the path.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/double"))
import rig

BURST_PAIRS = 10_000
RECORDS_PER_SECOND = 2_000_000


def feed(machine, folder, seconds):
    began, before = time.monotonic(), time.process_time() - time.thread_time()
    bursts = seconds * RECORDS_PER_SECOND // (2 * BURST_PAIRS)
    with machine.recording(folder):
        for burst in range(bursts):
            time.sleep(max(0, began + burst * seconds / bursts - time.monotonic()))
            machine.c.double_flood(BURST_PAIRS, time.time_ns(), b"_Z4gemmIfEvPT_")
            machine.step()
    return 2 * BURST_PAIRS * bursts, time.process_time() - time.thread_time() - before


def main():
    with tempfile.TemporaryDirectory() as scratch:
        machine = rig.Machine(rig.build("newest", Path(scratch)))
        for seconds in 2, 8:
            folder = Path(scratch, str(seconds))
            sent, cpu_s = feed(machine, folder, seconds)
            peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            parts = [part for table in ("kernels", "spans") for part in (folder / table).iterdir()]
            kept = sum(pyarrow.parquet.read_metadata(part).num_rows for part in parts)
            millions = sent / cpu_s / 1e6
            print(f"{kept:,} of {sent:,} records kept, {millions:.2f} million a CPU second, peak {peak_mib:.0f} MiB")
        peer_s = 0
        for part in parts:
            table, before = pyarrow.parquet.read_table(part), time.process_time()
            pyarrow.parquet.write_table(table, Path(scratch, "peer.parquet"), compression="zstd")
            peer_s += time.process_time() - before
        print(f"{cpu_s / peer_s:.2f} times the CPU time that pyarrow takes to write the same tables")


if __name__ == "__main__":
    main()
