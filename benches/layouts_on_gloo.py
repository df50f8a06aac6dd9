"""Records a model in one process, asks for its layouts on two ranks, and then runs each of them, unrecorded.

    python benches/layouts_on_gloo.py [ROUNDS]

The ranks and their link are those of `predicting.py`, which takes root and iproute2.
"""

import os
import statistics
import sys
from collections import defaultdict

from predicting import Rank, on_two_ranks
from split_jobs import build, training_step

import marey

# The model, its width and sequence length, the global batch, and the link in Mbit/s. On a faster link, two
# cores that also run the network are the limit.
JOBS = [
    ("mlp", 512, 1, 512, 500),
    ("mlp", 128, 1, 4096, 500),
    ("transformer", 256, 64, 16, 500),
    ("transformer", 96, 128, 32, 300),
]
# How each is run, and what is asked for it.
LAYOUTS = {
    "data": ({"layout": "data"}, {"tensor": 1, "pipeline": 1, "sharding": "none"}),
    "FSDP2": ({"layout": "fsdp"}, {"tensor": 1, "pipeline": 1, "sharding": "parameters"}),
    "tensor": ({"layout": "tensor"}, {"tensor": 2, "sequence_parallel": False}),
    "1F1B x 2": ({"layout": "pipeline", "microbatches": 2}, {"pipeline": 2, "chunks": 1}),
    "1F1B x 8": ({"layout": "pipeline", "microbatches": 8}, {"pipeline": 2, "chunks": 1}),
    "interleaved": ({"layout": "pipeline", "microbatches": 4, "chunks": 2}, {"pipeline": 2, "chunks": 2}),
}
TARGET = 0.12


def run_round(rank, namespaces, folder):
    """For each job, its trace and the step that was measured for each layout."""
    own, results = Rank(rank, namespaces, folder), []
    for name, width, length, size, mbit in JOBS:

        def step(name=name, width=width, length=length, size=size, **how):
            model, inputs = build(name, width, length)
            return training_step(model, inputs(size), **how)

        # Both ranks train alone, so that the machine is as busy as it is later.
        trace = own.add(step(layout="single"), mbit, size, alone=True)
        times = {title: own.add(step(**how), mbit) for title, (how, _) in LAYOUTS.items()}
        own.run()
        results.append((trace, {title: statistics.median(steps) for title, steps in times.items()}))
    return results


def main():
    misses, held, regrets = defaultdict(list), [], []
    for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else 1):
        with on_two_ranks(run_round) as results:
            for (name, width, _, size, mbit), (trace, measured) in zip(JOBS, results, strict=True):
                predicted = {}
                for title, (how, asked) in LAYOUTS.items():
                    samples = size // how.get("microbatches", 2 if "sharding" in asked else 1)
                    options = {"world_size": 2, "bandwidth": f"{mbit}Mbit", "microbatch_size": samples, **asked}
                    found = marey.layouts(trace, global_batch=size, **options).to_dict()["layouts"][0]
                    predicted[title] = found["predicted_step_ns"]
                    misses[title].append(predicted[title] / measured[title] - 1)
                    held.append(found["low_step_ns"] <= measured[title] <= found["high_step_ns"])
                regrets.append(measured[min(predicted, key=predicted.get)] / min(measured.values()) - 1)
                cells = (f"{title} {predicted[title] / 1e6:.0f}/{measured[title] / 1e6:.0f}" for title in LAYOUTS)
                print(f"{name} of {width}, predicted/measured ms:", ", ".join(cells), flush=True)
    for title, errors in misses.items():
        print(f"{title:12} mean error {statistics.mean(map(abs, errors)):.1%}, bias {statistics.mean(errors):+.1%}")
    error = statistics.mean(abs(miss) for errors in misses.values() for miss in errors)
    print(f"all: {error:.1%}; the interval held {sum(held)} of {len(held)} times")
    print(
        f"the chosen layout was slower than the best by {statistics.mean(regrets):.1%}, and at worst {max(regrets):.0%}"
    )
    sys.exit(error > TARGET)


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("this benchmark makes network namespaces, which takes root")
    main()
