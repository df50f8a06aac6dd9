"""How well the function behind `--gpu` carries a workload's time from one GPU to another.

    python benches/across_gpus.py [DATA_FOLDER]

It moves real traces between two GPUs, and then NeuSight's workloads between eight.
"""

import itertools
import sys
from pathlib import Path

import private_models

import marey

DATA = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared/data")


def real_traces():
    """The same three models on an H100 and an MI300X (AMD-AGI/TraceLens, MIT), with other kernels on each."""
    for model, (source, target) in itertools.product(
        ["bert", "qwen", "timesformer"], itertools.permutations(["h100", "mi300"])
    ):
        names, traces = {"h100": "H100", "mi300": "MI300X"}, DATA / "kineto/single"
        moved = marey.predict(
            traces / f"{source}-{model}.json.gz", gpu=names[target], recorded_gpu=names[source]
        ).to_dict()
        real = marey.predict(traces / f"{target}-{model}.json.gz").to_dict()
        misses = [moved[key] / real[key] - 1 for key in ("compute_ns", "predicted_step_ns")]
        print(f"{model}, {source} to {target}: kernels off by {misses[0]:+.0%}, the step by {misses[1]:+.0%}")


if __name__ == "__main__":
    real_traces()
    sys.exit(not private_models.meets_target("gpus", DATA))
