"""Whether marey names a planted mistake first, names its function, and predicts what the fix gains in a rerun.

The rerun is of both versions of the job, unrecorded. They take turns on the machine several times a second, so that
both meet the same speed of it.

python benches/mistakes.py [--keep FOLDER] [--held-out] [JOB...]
"""

import argparse
import bisect
import contextlib
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import forked

import marey


class Mistake(NamedTuple):
    kind: str
    function: str | None = None
    ranks: int | None = None


MISTAKES = {
    "tokenising_in_the_loop": Mistake("host_code", "tokenise"),
    "logging_every_step": Mistake("host_code", "log_weights"),
    "waiting_for_a_tracker": Mistake("host_code", "send_metrics"),
    "collecting_every_step": Mistake("gc"),
    "saving_too_often": Mistake("checkpoint", "keep_checkpoint"),
    "anomaly_detection_left_on": Mistake("debug_mode"),
    "optimizer_not_fused": Mistake("unfused_optimizer"),
    "recompiling_for_each_length": Mistake("recompilation", "smoothed_loss"),
    "history_that_grows": Mistake("drift", "summarise_history"),
    "busy_thread": Mistake("gil_contention", "poll_for_work"),
    "loading_without_workers": Mistake("input_pipeline", "decode_image"),
    "workers_that_restart": Mistake("input_pipeline"),
    "validating_too_often": Mistake("evaluation", "validate"),
    "accumulating_without_no_sync": Mistake("redundant_communication", ranks=2),
    "reducing_each_metric": Mistake("small_collectives", "reduce_metrics", ranks=2),
    "sharding_each_layer": Mistake("small_fsdp_units", ranks=2),
    "sharded_accumulation_that_syncs": Mistake("redundant_communication", ranks=2),
    "trainer_that_tokenises": Mistake("input_pipeline", "tokenise"),
    "trainer_with_a_slow_callback": Mistake("host_code", "describe_embedding"),
}

HELD_OUT = {
    "edit_distance_each_step": Mistake("host_code", "edit_distance"),
    "masks_built_in_python": Mistake("host_code", "mask_spans"),
    "writing_predictions": Mistake("host_code", "write_predictions"),
    "polling_a_scheduler": Mistake("host_code", "is_preempted"),
    "parsing_records_in_the_loader": Mistake("input_pipeline", "parse"),
    "one_worker_on_a_network_disk": Mistake("input_pipeline", "read_shard"),
    "a_loader_for_each_shard": Mistake("input_pipeline"),
    "collecting_after_each_few_steps": Mistake("gc"),
    "keeping_every_few_steps": Mistake("checkpoint", "store"),
    "scoring_the_test_set": Mistake("evaluation", "accuracy"),
    "anomaly_mode_from_a_flag": Mistake("debug_mode"),
    "many_heads_with_plain_adamw": Mistake("unfused_optimizer"),
    "compiling_for_each_image_size": Mistake("recompilation", "dice_loss"),
    "a_curve_smoothed_from_its_start": Mistake("drift", "smooth"),
    "accumulating_in_a_helper": Mistake("redundant_communication", ranks=2),
    "averaging_each_buffer": Mistake("small_collectives", "average_statistics", ranks=2),
    "sharding_each_projection": Mistake("small_fsdp_units", ranks=2),
    "trainer_that_plots_gradients": Mistake("host_code", "histogram_of_weights"),
}

# A turn of the mistaken job. The fixed job's is shorter by as much as it is faster, so that both end together.
TURN_SECONDS = 0.25
WARM_UP_STEPS = 5


class Outcome(NamedTuple):
    is_first: bool
    # None if the mistake has no function.
    is_placed: bool | None
    error: float
    is_gone: bool


def run_job(job, is_fixed, folder):
    import held_out_jobs
    import mistaken_jobs

    # A loader's workers are then paused with the job.
    os.setpgid(0, 0)
    return mistaken_jobs.run(getattr(held_out_jobs if job in HELD_OUT else mistaken_jobs, job), is_fixed, folder)


def job_of(job, is_fixed, folder=None):
    return forked.Job(
        run_job, job, is_fixed, folder, ranks=(MISTAKES | HELD_OUT)[job].ranks, env={"HF_HUB_OFFLINE": "1"}
    )


def step_ends(running):
    outcome = running.outcomes(seconds=300)[0]
    assert outcome.value, outcome.stderr
    return outcome.value[WARM_UP_STEPS - 1 :]


def record(job, is_fixed, folder):
    """The mean step in seconds by the job's own clock, and the bottlenecks by kind."""
    with job_of(job, is_fixed, folder) as running:
        ends = step_ends(running)
    bottlenecks = marey.open(folder).analyze().to_dict()["bottlenecks"]
    return (ends[-1] - ends[0]) / (len(ends) - 1), {found["kind"]: found for found in bottlenecks}


class Turns:
    """A job that runs only in its turns."""

    def __init__(self, running, seconds):
        self.running, self.seconds = running, seconds
        self.starts, self.ends = [time.perf_counter()], []

    def is_running(self):
        return any(process.is_alive() for process in self.running.processes)

    def send(self, number):
        for process in self.running.processes:
            # It has ended, or has no group of its own yet.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def pause(self):
        self.send(signal.SIGSTOP)
        self.ends.append(time.perf_counter())

    def take(self):
        self.starts.append(time.perf_counter())
        self.send(signal.SIGCONT)
        time.sleep(self.seconds)
        self.pause()

    def own_time(self, moment):
        begun = bisect.bisect(self.starts, moment)
        return sum(min(end, moment) - start for start, end in zip(self.starts[:begun], self.ends, strict=False))

    def mean_step(self):
        ends = step_ends(self.running)
        return (self.own_time(ends[-1]) - self.own_time(ends[0])) / (len(ends) - 1)


def rerun(job, expected_ratio):
    """The share of the mean step that the fix gains."""
    with job_of(job, False) as mistaken, job_of(job, True) as fixed:
        slow, fast = Turns(mistaken, TURN_SECONDS), Turns(fixed, TURN_SECONDS * expected_ratio)
        slow.pause()
        fast.pause()
        while unfinished := [turns for turns in (slow, fast) if turns.is_running()]:
            for turns in unfinished:
                turns.take()
        return 1 - fast.mean_step() / slow.mean_step()


def judge(job, root):
    kind, function, _ = (MISTAKES | HELD_OUT)[job]
    slow, before = record(job, False, root / job / "mistaken")
    fast, after = record(job, True, root / job / "fixed")
    found = before.get(kind, {"gain_ns": 0, "where": []})
    predicted, measured = found["gain_ns"] / 1e9 / slow, rerun(job, fast / slow)
    places = [place["name"].rpartition(".")[2] for place in found["where"][:3] if place["line"]]
    outcome = Outcome(
        is_first=next(iter(before), None) == kind,
        is_placed=function and function in places,
        error=abs(predicted / measured - 1),
        is_gone=kind not in after or after[kind]["advice"] != found.get("advice"),
    )
    gains = f"gain {predicted:.1%} of {slow * 1e3:.0f} ms, rerun {measured:.1%}"
    print(f"{job}: {', '.join(before)} at {places}; {gains}; afterwards {', '.join(after) or 'nothing'}", flush=True)
    return outcome


def report(outcomes):
    """Returns whether every target is met."""
    is_met = True
    placed = [outcome.is_placed for outcome in outcomes if outcome.is_placed is not None]
    for what, passes, target in (
        ("the right cause is first", [outcome.is_first for outcome in outcomes], 0.9),
        ("the function is named", placed, 0.9),
        ("the advice is gone after the fix", [outcome.is_gone for outcome in outcomes], 0.95),
    ):
        print(f"{what} in {sum(passes)} of {len(passes)}; the target is {target:.0%}")
        is_met &= sum(passes) >= target * len(passes)
    error = statistics.median(outcome.error for outcome in outcomes)
    print(f"the gain is off by a median of {error:.0%}; the target is 10%")
    return is_met and error <= 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the traces")
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--held-out", action="store_true", help="the jobs that were written after the rules")
    options = parser.parse_args()
    jobs = options.jobs or (HELD_OUT if options.held_out else MISTAKES)
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = [judge(job, options.keep or Path(scratch)) for job in jobs]
    sys.exit(not report(outcomes))


if __name__ == "__main__":
    main()
