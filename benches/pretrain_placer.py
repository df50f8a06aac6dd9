"""Pre-trains the learned placer on generated graphs, and writes the weights that marey ships.

    python benches/pretrain_placer.py [GRAPHS]

No graph of a real model is used, so those of `placing.py` are all new to it.
"""

import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

import torch

from marey import _native
from marey._plan import learned

ROUNDS_ON_A_GRAPH = 150


def generated_graph(draw):
    """A chain of alike blocks, each with a few branches and a shortcut, whose costs span orders of magnitude."""
    spread, transfer_scale = draw.uniform(0.5, 2.5), 10 ** draw.uniform(-2, 0.5)
    branches = [draw.randint(1, 6) for _ in range(draw.choice([1, 1, 2, 4]))]
    block = [(draw.lognormvariate(0, spread), draw.lognormvariate(0, 1)) for _ in range(sum(branches) + 1)]
    nodes, edges, outputs = [], [], []

    def add(time, transfer, inputs):
        time *= draw.uniform(0.7, 1.4)
        nodes.append(
            {
                "id": len(nodes),
                "fpgaLatency": time,
                "cpuLatency": time * draw.uniform(2, 80),
                "size": draw.expovariate(1),
            }
        )
        outputs.append(transfer * transfer_scale)
        edges.extend({"sourceId": source, "destId": len(nodes) - 1, "cost": outputs[source]} for source in inputs)
        return len(nodes) - 1

    last, count = add(*block[0], []), 2 ** draw.uniform(4.5, 9.5)
    while len(nodes) < count:
        costs, ends = iter(block), [last]
        for length in branches:
            end = last
            for _ in range(length):
                end = add(*next(costs), [end])
            ends.append(end)
        last = add(*next(costs), ends)
    gpus = draw.randint(2, 8)
    room = sum(node["size"] for node in nodes) / gpus * draw.choice([1.3, 2, 10])
    return {"maxFPGAs": gpus, "maxCPUs": 1, "maxSizePerFPGA": room * 1e6, "edges": edges} | {
        "nodes": [node | {"size": node["size"] * 1e6} for node in nodes]
    }


def even_split(placer):
    """As many groups on each GPU."""
    features = json.loads(placer.features())
    gpus, count = sum(not is_cpu for is_cpu, *_ in features["devices"]), len(features["groups"])
    return [position * gpus // count for position in range(count)]


def main(graphs):
    draw = random.Random(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, learned.seeded(0):
        policy, path = learned.new_policy(), Path(folder, "graph.json")
        for _ in range(graphs):
            path.write_text(json.dumps(generated_graph(draw)))
            placer = _native.Placer.from_file(str(path), "{}")
            next(itertools.islice(learned.improve(placer, even_split(placer), policy), ROUNDS_ON_A_GRAPH, None))
    weights = torch.nn.utils.parameters_to_vector(policy.parameters()).tolist()
    learned.WEIGHTS.write_text(json.dumps([round(weight, 3) for weight in weights], separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300)
