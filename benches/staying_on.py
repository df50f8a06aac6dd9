"""A soak of `light` over 100,000 real two-rank steps, and what both levels write in a day. Exits with 1 on a miss."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import marey

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from forked import Job

STEPS, MAX_BYTES, PAUSE_SECONDS = 100_000, 8_000_000, 0.001
SAMPLE_EVERY, MOST_GROWTH_MIB = 500, 1
DAY_STEPS, JOURNAL_BYTES = 86_400, 24 << 20


def own_bytes(folder: Path, pattern: str = "*") -> int:
    total = 0
    for file in folder.glob(f"*/*_{os.getpid()}_{pattern}"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def soak(folder: Path) -> list[tuple[float, int, int]]:
    """Samples of resident MiB, open descriptors and bytes on disk."""
    import torch
    from forked import Training

    training, samples = Training(torch.nn.parallel.DistributedDataParallel), []
    with marey.record(folder, detail="light", max_size=MAX_BYTES):
        for step in range(STEPS):
            with marey.span("load", "data_loading"):
                time.sleep(PAUSE_SECONDS)
            training.steps(1)
            if step % SAMPLE_EVERY == 0:
                pages = int(Path("/proc/self/statm").read_text().split()[1])
                samples.append(
                    (pages * os.sysconf("SC_PAGESIZE") / 2**20, len(os.listdir("/proc/self/fd")), own_bytes(folder))
                )
    return samples


def write_steps(folder: Path, detail: str, steps: int) -> tuple[int, int, int]:
    """The bytes of the parts, about those of their journals, and the number of tables with rows."""
    import torch

    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 4)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    with marey.record(folder, detail=detail):
        for batch in torch.utils.data.DataLoader(torch.randn(steps, 4, 16)):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        time.sleep(1)
        journals, tables = own_bytes(folder, "*.arrows"), len(list(folder.glob(f"journals/*_{os.getpid()}_*")))
    return own_bytes(folder, "*.parquet"), journals, tables


def values(function: object, *args: object) -> list[Any]:
    with Job(function, *args, ranks=2) as job:
        outcomes = job.outcomes(3600)
    assert all(outcome.code == 0 for outcome in outcomes), outcomes
    return [outcome.value for outcome in outcomes]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for detail, steps in ("light", 1010), ("full", 60):
            folder = Path(scratch, detail)
            parts, journals, tables = values(write_steps, folder, detail, steps)[0]
            rows, files = marey.check(folder)["rows"] / 2 / steps, journals / steps * DAY_STEPS / JOURNAL_BYTES * tables
            print(f"{detail}: {rows:.0f} rows and {parts / steps:.0f} B a step; at a step a second,", end=" ")
            print(f"{parts / steps * DAY_STEPS / 1e6:.0f} MB and {files:.0f} files a rank and day", flush=True)
        folder, holds = Path(scratch, "soak"), True
        for rank, samples in enumerate(values(soak, folder)):
            # Buffers reach their sizes in the first part of the run.
            early, late = samples[len(samples) // 4 : len(samples) // 2], samples[-len(samples) // 4 :]
            (mib, descriptors, _), (late_mib, late_descriptors, _) = (
                map(max, zip(*it, strict=True)) for it in (early, late)
            )
            largest = max(sample[2] for sample in samples)
            print(
                f"rank {rank}: {mib:.1f} then {late_mib:.1f} MiB, {descriptors} then {late_descriptors} descriptors,",
                end=" ",
            )
            print(f"at most {largest / 1e6:.1f} of {MAX_BYTES / 1e6:.0f} MB")
            holds &= late_mib - mib <= MOST_GROWTH_MIB and late_descriptors <= descriptors + 2 and largest <= MAX_BYTES
        trace = marey.open(folder)
        analysis = trace.analyze()
        print(f"{trace.steps.num_rows // 2:,} steps are listed\n{analysis}")
        holds &= analysis.to_dict()["changes"] == [] and marey.check(folder)["valid"]
    sys.exit(not holds)


if __name__ == "__main__":
    main()
