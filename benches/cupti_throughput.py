"""CPU time that marey's own threads spend from a CUPTI buffer to sealed Parquet, fed by the test double.

The double's thread, which stands for the job, is left out. The peer is pyarrow writing the same finished tables to
Parquet, which is only the last stage of the path.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/double"))
import rig

BURST_PAIRS = 10_000
RECORDS_PER_SECOND = 2_000_000
SECONDS = 32
BURSTS = SECONDS * RECORDS_PER_SECOND // (2 * BURST_PAIRS)


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def feed(machine, folder):
    """Returns the CPU time of all other threads, and the most memory held in each quarter of the run."""
    began, before = time.monotonic(), time.process_time() - time.thread_time()
    peaks_mib = [0] * 4
    with machine.recording(folder):
        for burst in range(BURSTS):
            time.sleep(max(0, began + burst * SECONDS / BURSTS - time.monotonic()))
            machine.c.double_flood(BURST_PAIRS, time.time_ns(), b"_Z4gemmIfEvPT_")
            machine.step()
            quarter = 4 * burst // BURSTS
            peaks_mib[quarter] = max(peaks_mib[quarter], resident_mib())
    return time.process_time() - time.thread_time() - before, peaks_mib


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, sent = Path(scratch, "trace"), 2 * BURST_PAIRS * BURSTS
        cpu_s, peaks_mib = feed(rig.Machine(rig.build("newest", Path(scratch))), folder)
        parts = [part for table in ("kernels", "spans") for part in (folder / table).iterdir()]
        kept = sum(pyarrow.parquet.read_metadata(part).num_rows for part in parts)
        print(f"{kept:,} of {sent:,} records kept, {sent / cpu_s / 1e6:.2f} million a CPU second")
        print("most memory in each quarter of the run:", ", ".join(f"{peak:.0f}" for peak in peaks_mib), "MiB")
        peer_s = 0
        for part in parts:
            table, before = pyarrow.parquet.read_table(part), time.process_time()
            pyarrow.parquet.write_table(table, Path(scratch, "peer.parquet"), compression="zstd")
            peer_s += time.process_time() - before
        print(f"{cpu_s / peer_s:.2f} times the CPU time that pyarrow takes to write the same tables")


if __name__ == "__main__":
    main()
