"""How well the function behind `--gpu` carries a workload's time from one GPU to another.

    python benches/across_gpus.py [DATA_FOLDER]

The measurements are NeuSight's (sitar-lab/NeuSight, MIT): FP32 transformers from end to end, and single kernels. They
come with no traces, so each workload is written out as its kernels here, and its time on the source GPU is shared among
them as that GPU's own kernel measurements suggest. The exponent is fitted again for each target, without it.
"""

import csv
import gzip
import itertools
import json
import math
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import numpy

import marey
from marey import _native

DATA = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[2] / "shared/data")
TARGET, INTERVAL = 0.15, 1.4
# Width, heads, and the vocabulary of a language model's head.
MODELS = {
    "bert_large": (1024, 16, 0),
    "gpt2_large": (1280, 20, 50257),
    "gpt3_xl": (3072, 24, 50257),
    "gpt3_27": (2560, 32, 50257),
    "opt_13": (2048, 32, 50272),
    "switchxl4": (1024, 32, 0),
}
LAYERS = {"bert_large": 24, "gpt2_large": 36, "gpt3_xl": 24, "gpt3_27": 32, "opt_13": 24, "switchxl4": 24}


def read(name):
    with (gzip.open if name.endswith(".gz") else open)(DATA / "gpus" / name, "rt") as file:
        return list(csv.DictReader(file))


def product(batch, rows, columns, inner):
    size = 4 * batch * (rows * inner + inner * columns + rows * columns)
    return {"kind": "arithmetic", "precision": "fp32", "flops": 2.0 * batch * rows * columns * inner, "bytes": size}


def kernels_of(workload, layers):
    """Each is how often it runs, and a product's four sizes or the bytes that it streams."""
    name, mode, length, batch = workload.split("-")
    (width, heads, vocabulary), length, batch = MODELS[name], int(length), int(batch)
    tokens, scores = batch * length, batch * heads * length**2
    layer = [(4, (1, tokens, width, width)), (1, (1, tokens, 4 * width, width)), (1, (1, tokens, width, 4 * width))]
    layer += [
        (1, (batch * heads, length, length, width // heads)),
        (1, (batch * heads, length, width // heads, length)),
    ]
    # Scaling, masking and softmax; the activation; norms, sums and transposes.
    layer += [(3, 8 * scores), (1, 32 * tokens * width), (9, 8 * tokens * width)]
    head = [(1, (1, tokens, vocabulary, width))] if vocabulary else []
    passes = 3 if mode == "train" else 1
    return [(count * passes, what) for count, what in [(count * layers, what) for count, what in layer] + head]


class Data:
    def __init__(self):
        sheets = json.loads((DATA / "gpus/devices.json").read_text())
        self.gpus = {
            name: {
                "name": name,
                "memory_gib": 1,
                "bandwidth_gb_per_second": it["Mem_Bw"],
                "fp32_tflops": it["SingleFLOPs"] / 1e3,
            }
            for name, it in sheets.items()
        }
        self.products = defaultdict(dict)
        for row in read("kernels_linear.csv.gz") + read("kernels_bmm.csv.gz"):
            sizes = tuple(int(row[key]) for key in "BMNK")
            self.products[row["Device"].replace(" ", "_")][sizes] = float(row["Latency"]) * 1e6
        self.workloads = defaultdict(dict)
        for row in read("e2e.csv"):
            name, _, _, _, *options = row["workload"].split("-")
            if name in MODELS and not options:  # those are fused, or on several GPUs
                self.workloads[row["workload"], LAYERS[name]][row["device"]] = float(row["e2e_latency"]) * 1e6

    def move(self, works, source, target, exponent):
        return _native.on_another_gpu(json.dumps([works, self.gpus[source], self.gpus[target], {"exponent": exponent}]))

    def fit(self, without=None):
        """The exponent that best carries the total time of the products that two other GPUs both ran."""
        pairs = []
        for source, target in itertools.permutations(sorted(self.products.keys() & self.gpus.keys() - {without}), 2):
            shared = sorted(self.products[source].keys() & self.products[target].keys())
            shared = shared[:: max(1, len(shared) // 150)]
            if len(shared) >= 20:
                works = [(product(*sizes), self.products[source][sizes]) for sizes in shared]
                pairs.append((works, source, target, sum(self.products[target][sizes] for sizes in shared)))

        def miss(exponent):
            return sum(math.log(sum(self.move(*pair[:3], exponent)) / pair[3]) ** 2 for pair in pairs)

        return min(numpy.arange(0.2, 0.7, 0.02).tolist(), key=miss)

    def trace(self, workload, layers, device):
        """Its kernels and their times on this device, which add up to the time that was measured."""
        gpu, works = self.gpus[device], []
        for count, what in kernels_of(workload, layers):
            if isinstance(what, tuple):
                work = product(*what)
                length = math.hypot(
                    work["flops"] / self.sustained(device), work["bytes"] / gpu["bandwidth_gb_per_second"]
                )
            else:
                work, length = {"kind": "streaming"}, what / (0.81 * gpu["bandwidth_gb_per_second"])
            works.append((count, work, length))
        scale = self.workloads[workload, layers][device] / sum(count * length for count, _, length in works)
        return [count for count, _, _ in works], [(work, length * scale) for _, work, length in works]

    def sustained(self, device):
        rates = [
            product(*sizes)["flops"] / length
            for sizes, length in self.products[device].items()
            if min(sizes[1:]) >= 1024
        ]
        return statistics.median(rates) if rates else 0.8e3 * self.gpus[device]["fp32_tflops"]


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


def main():
    data, ratios, by_sheet = Data(), defaultdict(list), []
    data.sustained = {device: data.sustained(device) for device in data.gpus}.get
    exponents = {target: data.fit(without=target) for target in data.gpus}
    for (workload, layers), times in data.workloads.items():
        for source, target in itertools.permutations(times, 2):
            counts, works = data.trace(workload, layers, source)
            ratios[target].append(
                numpy.dot(counts, data.move(works, source, target, exponents[target])) / times[target]
            )
            sheet = [
                data.gpus[source][key] / data.gpus[target][key] for key in ("fp32_tflops", "bandwidth_gb_per_second")
            ]
            by_sheet.append(abs(times[source] * math.sqrt(math.prod(sheet)) / times[target] - 1))
    print(f"exponent from all GPUs: {data.fit():.2f}\ntarget                 exponent  pairs  mean error")
    for target, found in ratios.items():
        print(f"{target:24} {exponents[target]:6.2f} {len(found):6} {numpy.mean(abs(numpy.array(found) - 1)):11.1%}")
    found = numpy.concatenate(list(ratios.values()))
    error, held = numpy.mean(abs(found - 1)), numpy.mean(abs(numpy.log(found)) <= math.log(INTERVAL))
    print(f"all {len(found)} pairs: {error:.1%}, against {statistics.mean(by_sheet):.1%} by the data sheet")
    print(f"the target is {TARGET:.0%}; within the interval: {held:.0%}\n")
    real_traces()
    sys.exit(bool(error > TARGET))


if __name__ == "__main__":
    main()
