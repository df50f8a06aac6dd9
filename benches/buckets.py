"""What recording to a bucket costs, beside recording to a disk. It needs MinIO, which it starts on loopback.

Two forks of one job, one for each destination, take turns on one core. The cost is the training thread's CPU time.
"""

import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import marey

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from forked import Training
from servers import S3Server

# With the pauses this covers four uploads.
SECONDS = 125
STEPS_IN_A_TURN = 200
URL = "s3://traces/bench"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        server = S3Server(Path(scratch))
        server.start()
        try:
            os.environ.update(server.variables)
            compare(server, Path(scratch))
        finally:
            server.kill()


def compare(server: S3Server, scratch: Path) -> None:
    jobs = [start_job(destination, scratch) for destination in (scratch / "disk", URL)]
    began, ratios = time.monotonic(), []
    while time.monotonic() - began < SECONDS:
        order = jobs if len(ratios) % 2 else jobs[::-1]
        times = {job: (job.send(True), job.recv())[1] for job in order}
        ratios.append(times[jobs[1]] / times[jobs[0]])
    requests, hours = count_requests(server), (time.monotonic() - began) / 3600
    ends = [(job.send(False), job.recv())[1] for job in jobs]
    print(f"A step's CPU time in the training thread, bucket over disk: {statistics.median(ratios):.3f}")
    print(f"Ending the recording took {ends[0]:.2f} s on the disk, and {ends[1]:.2f} s in the bucket")
    for name, count in requests.most_common():
        print(f"  {count / hours:6.0f} {name} requests an hour")


def start_job(destination: Path | str, scratch: Path):
    ours, theirs = multiprocessing.Pipe()

    def serve() -> None:
        torch.set_num_threads(1)
        job = Training()
        with marey.record(destination, spool=scratch / "spool" if destination == URL else None):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
            while theirs.recv():
                began = time.thread_time_ns()
                job.steps(STEPS_IN_A_TURN)
                theirs.send(time.thread_time_ns() - began)
            ended = time.monotonic()
        theirs.send(time.monotonic() - ended)

    multiprocessing.get_context("fork").Process(target=serve).start()
    return ours


def count_requests(server: S3Server) -> Counter[str]:
    metrics = server.get("/minio/metrics/v3/api/requests")
    counts = re.findall(r'^minio_api_requests_total\{name="(\w+)".*\} (\S+)$', metrics, re.MULTILINE)
    return Counter({name: float(count) for name, count in counts})


if __name__ == "__main__":
    main()
