"""Whether marey names a planted mistake first, names its function, and predicts what the fix gains in a rerun.

python benches/mistakes.py [--keep FOLDER] [--held-out] [JOB...]
"""

import argparse
import statistics
import sys
import tempfile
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
    "metric_in_python": Mistake("host_code", "confusion_matrix"),
    "augmenting_in_the_loop": Mistake("host_code", "median_blur"),
    "uploading_weights": Mistake("host_code", "snapshot_weights"),
    "reading_from_slow_storage": Mistake("input_pipeline", "download"),
    "too_few_workers": Mistake("input_pipeline", "clean"),
    "short_epochs": Mistake("input_pipeline"),
    "freeing_memory_by_hand": Mistake("gc"),
    "saving_the_last_step": Mistake("checkpoint", "save_last"),
    "early_stopping_every_few_steps": Mistake("evaluation", "perplexity"),
    "hunting_a_nan": Mistake("debug_mode"),
    "wide_tables_with_plain_adam": Mistake("unfused_optimizer"),
    "compiling_on_a_python_number": Mistake("recompilation", "warm_up_loss"),
    "records_that_pile_up": Mistake("drift", "keep_best"),
    "microbatches_that_all_reduce": Mistake("redundant_communication", ranks=2),
    "data_parallel_by_hand": Mistake("small_collectives", "average_gradients", ranks=2),
    "sharding_each_convolution": Mistake("small_fsdp_units", ranks=2),
    "trainer_that_scores_samples": Mistake("host_code", "compare_samples"),
}


class Outcome(NamedTuple):
    is_first: bool
    # None if the mistake has no function.
    is_placed: bool | None
    error: float
    is_gone: bool


def run_job(job, is_fixed, folder):
    import held_out_jobs
    import mistaken_jobs

    return mistaken_jobs.run(getattr(held_out_jobs if job in HELD_OUT else mistaken_jobs, job), is_fixed, folder)


def measure(job, is_fixed, folder):
    """The mean step in nanoseconds by the job's own clock, and the bottlenecks by kind."""
    ranks = (MISTAKES | HELD_OUT)[job].ranks
    outcome = forked.run(run_job, job, is_fixed, folder, ranks=ranks, env={"HF_HUB_OFFLINE": "1"})
    bottlenecks = marey.open(folder).analyze().to_dict()["bottlenecks"]
    return (outcome[0] if ranks else outcome).value * 1e9, {found["kind"]: found for found in bottlenecks}


def judge(job, root):
    kind, function, _ = (MISTAKES | HELD_OUT)[job]
    slow_ns, before = measure(job, False, root / job / "mistaken")
    fast_ns, after = measure(job, True, root / job / "fixed")
    found = before.get(kind, {"gain_ns": 0, "where": []})
    places = [place["name"].rpartition(".")[2] for place in found["where"][:3] if place["line"]]
    outcome = Outcome(
        is_first=next(iter(before), None) == kind,
        is_placed=function and function in places,
        error=abs(found["gain_ns"] / (slow_ns - fast_ns) - 1),
        is_gone=kind not in after or after[kind]["advice"] != found.get("advice"),
    )
    gains = f"gain {found['gain_ns'] / 1e6:.1f} ms, rerun {(slow_ns - fast_ns) / 1e6:.1f} of {slow_ns / 1e6:.1f} ms"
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
