import gzip
import itertools
import json
import random
import sys
from pathlib import Path

import forked
import pytest
from commands import command

import marey

EXAMPLES = Path(__file__).parent.parent / "examples"


def language_model():
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))

        def forward(self, hidden):
            return hidden + self.mlp(hidden)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(100, 64), nn.Embedding(32, 64)
            self.blocks, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(64, 100, bias=False)
            self.head.weight = self.words.weight

        def forward(self, tokens):
            hidden = self.words(tokens) + self.places(torch.arange(32))
            for block in self.blocks:
                hidden = block(hidden)
            return self.head(hidden)

    torch.manual_seed(0)
    return Model(), torch.randint(100, (8, 32))


def train(folder, graph=True, wrapping=None):
    import torch
    from torch.utils.checkpoint import checkpoint

    model, tokens = language_model()
    if wrapping == "checkpoint":
        for block in model.blocks:
            block.forward = lambda hidden, inner=block.forward: checkpoint(inner, hidden, use_reentrant=False)
    if wrapping == "compile inside":
        model.head.forward = lambda hidden, inner=model.head.forward: torch.compile(inner, backend="eager")(hidden)
    wrap = {"ddp": torch.nn.parallel.DistributedDataParallel, "compile": lambda it: torch.compile(it, backend="eager")}
    model = wrap.get(wrapping, lambda it: it)(model)
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    with marey.record(folder, graph=graph):
        for _ in range(8):
            optimizer.zero_grad()
            loss = model(tokens).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, torch._C._len_torch_dispatch_stack(), len(torch.nn.modules.module._global_forward_hooks)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    forked.run(train, folder)
    return folder


def graph_in(folder):
    return json.loads(next(folder.glob("graphs/*.json")).read_text())


def test_the_graph_has_edges_memory_and_tied_weights(recorded):
    graph = graph_in(recorded)
    tied = next(parameter for parameter in graph["parameters"] if len(parameter["names"]) > 1)
    assert tied == {
        "names": ["words.weight", "head.weight"],
        "bytes": 25_600,
        "elements": 6400,
        "is_trained": True,
        "optimizer_bytes": 51_204,
    }
    block = next(call for call in graph["modules"] if call["path"] == "blocks.1")
    residual = graph["operators"][block["end"] - 1]
    assert [graph["tensors"][index]["bytes"] for index in residual["tensors"]] == [8 * 32 * 64 * 4] * 2
    made = [tensor for tensor in graph["tensors"] if block["first"] <= tensor["producer"] < block["end"]]
    # The backward pass needs the ReLU's result, and the block's own for the next one.
    assert [tensor["bytes"] // (8 * 32 * 4) for tensor in made if tensor.get("is_kept")] == [256, 64]
    assert marey.check(recorded)["valid"]


@pytest.mark.parametrize("wrapping", [None, "checkpoint", "ddp", "compile", "compile inside"])
def test_capturing_changes_nothing_and_leaves_nothing_behind(tmp_path, wrapping):
    ranks = 2 if wrapping == "ddp" else None
    runs = [forked.run(train, tmp_path / str(graph), graph, wrapping, ranks=ranks) for graph in (False, True)]
    plain, captured = (run[0] if ranks else run for run in runs)
    assert captured.value == (plain.value[0], 0, 0)
    if "compile" in str(wrapping):
        assert captured.said == ["marey: rank 0: the model's graph is not captured, because the job compiles"]
    else:
        assert captured.said == []
        assert "blocks.3" in marey.place(tmp_path / "True", devices=2).to_dict()["placement"]


def distil(folder):
    """Returns the modes that were active after an interrupt in the first step."""
    import contextlib

    import torch
    from torch import nn

    def interrupt(*_):
        raise KeyboardInterrupt

    (student, tokens), teacher = language_model(), nn.Embedding(100_000, 100)
    student = nn.Sequential(student, nn.Identity())
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    with marey.record(folder, graph=True):
        for step in range(4):
            with torch.no_grad():
                wanted = teacher(tokens)
            (student(tokens) - wanted).square().mean().backward()
            if step == 0:
                with teacher.register_forward_pre_hook(interrupt), contextlib.suppress(KeyboardInterrupt):
                    teacher(tokens)
            optimizer.step()
        return torch._C._len_torch_dispatch_stack()


def test_the_model_that_trains_is_taken_and_opened_to_its_blocks(tmp_path):
    assert forked.run(distil, tmp_path).value == 0
    assert graph_in(tmp_path)["root"] == "Sequential"
    assert "0.blocks.2" in marey.place(tmp_path, devices=2).to_dict()["placement"]


def test_a_pipeline_is_cut_between_blocks_and_told_of_its_tied_weights(recorded):
    found = marey.place(recorded, devices="2xgpu", speed="1,1", bandwidth="100GB/s", latency="0")
    content = found.to_dict()
    (cut,) = content["split_spec"]
    assert cut in ("blocks.1", "blocks.2", "blocks.3")
    assert content["stages"] == ["gpu0", "gpu1"]
    assert content["predicted_step_ns"] <= content["even_step_ns"]
    assert (found.device_map["words"], found.device_map["places"], found.device_map["head"]) == (0, 0, 1)
    assert "tied weights lie on several devices" in found.warnings[-1]
    assert {bar.name for bar in found.plot().data} == {"compute", "transfers", "memory", "limit"}


def test_one_process_keeps_tied_weights_together_and_within_memory(recorded, tmp_path):
    whole = marey.place(recorded, devices=1, objective="latency").to_dict()["devices"][0]["memory_bytes"]
    table = tmp_path / "devices.csv"
    table.write_text(f"Device;Count;Speed;Memory\ngpu;1;2,5;{int(0.7 * whole)} B\ngpu;1;1;1 GiB\n")
    found = json.loads(command("place", recorded, "--objective=latency", "--devices", table, "--json").stdout)
    assert found["placement"]["words"] == found["placement"]["head"]
    assert all(0 < device["memory_bytes"] <= device["capacity_bytes"] for device in found["devices"])
    names = [name for parameter in graph_in(recorded)["parameters"] for name in parameter["names"]]
    assert all(sum(f"{name}.".startswith(f"{key}.") for key in found["device_map"]) == 1 for name in names)


def test_memory_has_room_for_the_widest_operator_s_gradients(recorded):
    graph = graph_in(recorded)
    resting = sum(2 * parameter["bytes"] + parameter["optimizer_bytes"] for parameter in graph["parameters"])
    kept = sum(tensor["bytes"] for tensor in graph["tensors"] if tensor.get("is_kept"))
    (device,) = marey.place(recorded, devices=1, objective="latency").to_dict()["devices"]
    assert device["memory_bytes"] - resting - kept == 2 * 8 * 32 * 256 * 4, "the input and the result of a ReLU"


@pytest.mark.parametrize("objective", ["throughput", "latency"])
def test_no_device_is_busy_for_longer_than_the_step(recorded, objective):
    found = marey.place(recorded, devices=3, bandwidth="1MB/s", objective=objective).to_dict()
    assert max(device["load_ns"] for device in found["devices"]) <= found["predicted_step_ns"]
    assert max(device["even_load_ns"] for device in found["devices"]) <= found["even_step_ns"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "as in --devices 4"),
        (["--devices=2", "--memory=1MB"], "nothing fits: the nearest placement is"),
        (["--devices=2xZ9"], 'the GPU "Z9" is not in the table'),
        (["--devices=cuda:2,cuda:3", "--speed=1"], "CUDA_VISIBLE_DEVICES"),
        (["--devices=2,3"], "stands alone"),
        (["--devices=H100"], "give its --speed"),
        (["--devices=2", "--speed=0"], "out of range"),
        (["--devices=2", "--speed=1,2,3"], "3 values for 2 devices"),
    ],
)
def test_devices_that_cannot_be_used_are_refused(recorded, words, message):
    done = command("place", recorded, *words)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def chain(lengths, edges=(), **more):
    nodes = [{"id": at, "fpgaLatency": ms, "cpuLatency": 100 * ms, "size": 10} for at, ms in enumerate(lengths)]
    pairs = [*((at, at + 1) for at in range(len(lengths) - 1)), *edges]
    edges = [{"sourceId": source, "destId": target, "cost": 0.5} for source, target in pairs]
    return {"maxFPGAs": 2, "maxCPUs": 0, "maxSizePerFPGA": 100, "nodes": nodes, "edges": edges, **more}


def place_file(path, options):
    return marey.place(path, **options).to_dict()


@pytest.mark.parametrize("options", [{}, {"method": "learned", "time_budget": 0.5}])
def test_both_methods_balance_a_small_graph(tmp_path, options):
    path = tmp_path / "graph.json.gz"
    path.write_bytes(gzip.compress(json.dumps(chain([1, 1, 2, 4])).encode("utf-16")))
    found = forked.run(place_file, path, options).value
    assert found["placement"] == {"0": "gpu0", "1": "gpu0", "2": "gpu0", "3": "gpu1"}
    assert (found["predicted_step_ns"], found["even_step_ns"]) == (4_500_000, 6_500_000)


def steps_after_some_rounds(folder):
    """From an even split of graphs that are new to the weights: at the start, with the weights, and without."""
    sys.path.insert(0, str(EXAMPLES.parent / "benches"))
    import pretrain_placer

    from marey import _native
    from marey._plan import learned

    draw, costs = random.Random(1), []
    for _ in range(4):
        (folder / "graph.json").write_text(json.dumps(pretrain_placer.generated_graph(draw)))
        placer = _native.Placer.from_file(str(folder / "graph.json"), "{}")
        with learned.seeded(0):
            start = pretrain_placer.even_split(placer)
            policies = learned.pretrained_policy(), learned.new_policy()
            trained, new = (list(itertools.islice(learned.improve(placer, start, it), 20)) for it in policies)
        costs.append((trained[0].cost, trained[-1].cost, new[-1].cost))
    return [sum(column) for column in zip(*costs, strict=True)]


def test_the_shipped_weights_improve_a_placement_sooner_than_new_ones(tmp_path):
    at_the_start, with_the_weights, without = forked.run(steps_after_some_rounds, tmp_path).value
    assert with_the_weights < without < at_the_start


def learn_twice(folder):
    import torch

    state = torch.get_rng_state()
    found = [marey.place(folder, devices=3, method="learned", time_budget=0, seed=7).to_dict() for _ in range(2)]
    return found, torch.equal(state, torch.get_rng_state())


def test_the_learned_placer_is_seeded_and_keeps_a_pipeline_in_order(recorded):
    (first, second), has_same_random_state = forked.run(learn_twice, recorded).value
    assert (first, has_same_random_state) == (second, True)
    assert len(first["stages"]) == len(first["split_spec"]) + 1


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (chain([1, 1, 1, 1], [(2, 1)]), "a cycle of 2 node.s., so none of them can start: (1 -> 2 -> 1|2 -> 1 -> 2)"),
        (chain([1, 1], [(1, 9)]), "`destId` 9, which is no node"),
        (chain([1, -1]), "`fpgaLatency` of node 1 is -1"),
        (chain([1, 1, 1], maxSizePerFPGA=15), "5 B over the 15 B of gpu"),
        ({"traceEvents": []}, "recorded with --graph"),
    ],
)
def test_a_graph_that_cannot_be_placed_says_why(tmp_path, graph, message):
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    with pytest.raises(marey.Error, match=message):
        marey.place(tmp_path / "graph.json")


def run_example(folder):
    sys.path.insert(0, str(EXAMPLES))
    import place

    place.MICROBATCH = 64
    step = place.unsplit()
    return place.train(folder), [step() for _ in range(4)]


def test_the_example_s_pipeline_has_the_unsplit_model_s_loss(tmp_path):
    pipelined, unsplit = forked.run(run_example, tmp_path, ranks=2)[1].value
    assert pipelined == pytest.approx(unsplit, rel=1e-5)
    assert unsplit[-1] < unsplit[0]
