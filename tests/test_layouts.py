"""Layouts of real models on CPUs, as they are recorded whole or split, and of a simulated Llama on an A100."""

import json
import os
import shutil
import subprocess
import sys

import forked
import pytest
from commands import in_process
from llama import Llama
from split_jobs import build, training_step

import marey

CLUSTER = {"world_size": 64, "blocks": 32, "global_batch": 512, "bandwidth": "1600Gbit"}
UNLIMITED = {"memory": "100TB"}
PARTS = "compute", "recomputation", "tensor_communication", "data_communication", "pipeline", "launching"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return marey.open(Llama().write(tmp_path_factory.mktemp("llama")))


def found(trace, **options):
    return marey.layouts(trace, **CLUSTER | options).to_dict()


def only(trace, **options):
    pinned = {"tensor": 1, "pipeline": 1, "sharding": "none", "microbatch_size": 1, "chunks": 1, "checkpointing": False}
    return found(trace, **pinned | UNLIMITED | options)["layouts"][0]


def test_one_device_takes_the_step_that_was_recorded(llama):
    layout = only(llama, world_size=1, blocks=2, global_batch=1)
    assert layout["predicted_step_ns"] == pytest.approx(llama.analyze().to_dict()["measured_step_ns"], rel=0.01)
    elements = Llama().parameters(2)
    assert [layout["memory"][f"{part}_bytes"] for part in ("parameters", "gradients", "optimizer_state")] == [
        2 * elements,
        2 * elements,
        12 * elements,
    ]


def test_layouts_use_all_ranks_and_the_whole_batch_and_their_parts_add_up(llama):
    result = found(llama)
    layouts = result["layouts"]
    assert result["parameters"] == Llama().parameters(32)
    assert layouts == sorted(layouts, key=lambda layout: (not layout["fits"], layout["predicted_step_ns"]))
    assert len({layout["name"] for layout in layouts}) == len(layouts) > 30
    for layout in layouts:
        assert layout["data"] * layout["tensor"] * layout["pipeline"] == 64
        assert layout["data"] * layout["microbatches"] * layout["microbatch_size"] == 512
        assert sum(layout[f"{part}_ns"] for part in PARTS) == layout["predicted_step_ns"]
        assert layout["low_step_ns"] < layout["predicted_step_ns"] < layout["high_step_ns"]
        assert layout["fits"] == (layout["peak_memory_bytes"] <= result["capacity_bytes"])
        assert (layout["reason"] is None) == (layout is layouts[0])
    plain = next(layout for layout in layouts if layout["name"] == "data 64")
    assert (plain["fits"], "too much" in plain["reason"], "optimizer state" in plain["reason"]) == (False, True, True)


def test_the_search_finds_the_best_of_its_degrees(llama):
    degrees = {"tensor": 2, "pipeline": 4, "sharding": "optimizer"}
    each = [
        only(llama, **degrees, microbatch_size=size, chunks=chunks, checkpointing=checkpointing)
        for size in (1, 2, 4, 8, 16)
        for chunks in (1, 2, 4, 8)
        for checkpointing in (False, True)
    ]
    [best] = found(llama, **degrees, memory="30GB")["layouts"]
    fitting = [layout["predicted_step_ns"] for layout in each if layout["peak_memory_bytes"] <= 30e9]
    assert 0 < len(fitting) < len(each)
    assert min(fitting) <= best["predicted_step_ns"] <= 1.03 * min(fitting)


def test_the_mfu_counts_the_models_own_operations(llama):
    layout, model = only(llama, checkpointing=True, tensor=2), Llama()
    in_products = model.parameters(32) - model.vocabulary * model.width
    flops = 512 * model.length * 6 * (in_products + 32 * model.length * model.width)
    assert layout["mfu"] == pytest.approx(flops / layout["predicted_step_ns"] / 64 / 312e3, rel=0.001)


def test_tensor_parallelism_sums_four_times_a_block(llama):
    layout = only(llama, tensor=8, gpu_bandwidth="10GB/s")
    sums = layout["microbatches"] * (4 * 32 + 2)
    on_the_link = (
        layout["tensor_communication_ns"] - only(llama, tensor=8, gpu_bandwidth="20GB/s")["tensor_communication_ns"]
    )
    assert 2 * on_the_link == pytest.approx(sums * 2 * 7 / 8 * 2048 * 4096 * 2 / 7.8, rel=0.001)


def test_gathered_logits_take_more_memory_than_split_ones(llama):
    split, gathered = (only(llama, tensor=8, checkpointing=True, loss_parallel=choice) for choice in (None, False))
    assert gathered["peak_memory_bytes"] - split["peak_memory_bytes"] > 2048 * 32_000 * 10


def test_sequence_parallelism_does_not_divide_the_inputs_that_it_gathers(llama):
    def in_a_block(**options):
        few, more = (only(llama, blocks=blocks, **options)["memory"]["activations_bytes"] for blocks in (32, 33))
        gaps = 0.05 if options["tensor"] == 1 else 0.15
        return (more - few) / (1 + gaps)

    # Those of attention and of the MLP, as PyTorch's ColwiseParallel keeps them.
    inputs = 2 * 2048 * 4096 * 2
    assert in_a_block(tensor=8) == pytest.approx((in_a_block(tensor=1) - inputs) / 8 + inputs, rel=0.001)


def test_weights_may_fill_more_of_a_gpu_than_the_activations_of_tensor_parallelism(tmp_path):
    """Hagemann et al. (2023) ran both on A100s. The first was their fastest, and the second ran out of memory."""

    def llama_13b(length, **options):
        trace = marey.open(Llama(5120, 40, 13824, length, vocabulary=128_000).write(tmp_path / str(length)))
        return only(trace, blocks=40, sharding="optimizer", loss_parallel=False, memory=None, **options)

    assert llama_13b(2048, world_size=32)["fits"]
    with pytest.raises(marey.Error, match=r"no layout fits.* too much; .* of it is activations"):
        llama_13b(8192, tensor=8, microbatch_size=2)


def test_each_kind_of_sharding_divides_its_part_of_the_memory(llama):
    whole, optimizer, parameters = (
        only(llama, sharding=kind, nodes=64) for kind in ("none", "optimizer", "parameters")
    )
    for key, sharded in ("optimizer_state_bytes", optimizer), ("gradients_bytes", parameters):
        assert sharded["memory"][key] == whole["memory"][key] // 64
    assert optimizer["memory"]["parameters_bytes"] == whole["memory"]["parameters_bytes"]
    assert parameters["memory"]["parameters_bytes"] < whole["memory"]["parameters_bytes"] / 8
    assert [layout["sharded"] for layout in (whole, optimizer, parameters)] == [False, True, True]


def test_checkpointing_trades_a_forward_pass_for_memory(llama):
    plain, checkpointed = (only(llama, checkpointing=choice) for choice in (False, True))
    assert checkpointed["recomputation_ns"] == pytest.approx(0.3 * plain["compute_ns"], rel=0.1)
    assert checkpointed["memory"]["activations_bytes"] < plain["memory"]["activations_bytes"] / 4


def test_interleaving_shortens_the_bubble_and_holds_more(llama):
    free_links = {"bandwidth": "1000TB/s", "gpu_bandwidth": "1000TB/s"}
    plain, interleaved = (only(llama, pipeline=8, global_batch=128, chunks=chunks, **free_links) for chunks in (1, 4))
    # Four chunks take three quarters off a bubble of 7 passes, beside 16 microbatches.
    saved = plain["pipeline_ns"] - interleaved["pipeline_ns"]
    assert saved == pytest.approx(3 / 4 * 7 / 16 * plain["compute_ns"], rel=0.3)
    assert interleaved["memory"]["activations_bytes"] > plain["memory"]["activations_bytes"]
    assert (plain["schedule"], interleaved["schedule"]) == ("1F1B", "interleaved")


def test_a_slow_network_favours_a_pipeline_and_a_faster_gpu_is_faster(llama):
    fast, slow = (found(llama, bandwidth=rate)["layouts"][0] for rate in ("3200Gbit", "25Gbit"))
    assert (fast["pipeline"], slow["pipeline"] > 1) == (1, True)
    assert 1.8 < only(llama)["compute_ns"] / only(llama, gpu="H100")["compute_ns"] < 3


def test_the_settings_say_the_same_as_the_layout(llama):
    layout = only(llama, tensor=2, pipeline=4, blocks=30, sharding="optimizer", checkpointing=True)
    assert {"--pipeline-model-parallel-layout=Et*8|t*8|t*7|t*7L", "--use-distributed-optimizer"} < set(
        layout["megatron"]
    )
    assert {"--tensor-model-parallel-size=2", "--sequence-parallel", "--recompute-granularity=full"} < set(
        layout["megatron"]
    )
    assert {
        "config.parallelism.data_parallel_shard_degree = 8",
        "config.parallelism.num_pp_microbatches = 64",
        f"config.training.num_tokens_per_train_step = {512 * 2048}",
    } < set(layout["torchtitan"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"world_size": 1, "blocks": 80},
            r"no layout fits. The smallest, one device, needs \d+ GB, which is \d+ GB too much",
        ),
        ({"world_size": 48, "tensor": 3}, "tensor 3: it does not divide the 32 attention heads"),
        ({"pipeline": 64}, "pipeline 64: the model has only 32 blocks"),
        ({"global_batch": 100, "tensor": 1, "pipeline": 1}, "64 copies cannot share the global batch of 100"),
        ({"pipeline": 2, "sharding": "parameters", "tensor": 1}, "a pipeline shards only its optimizer"),
        ({"pipeline": 1, "chunks": 2}, "only a pipeline is interleaved"),
        ({"bandwidth": None}, "no trace shows how fast a link between nodes is"),
        ({"nodes": 5}, "cannot be shared evenly among 5 nodes"),
        ({"blocks": 10**6}, "it must be from 1 to 1024"),
        ({"world_size": 0}, "the world size is 0"),
        ({"sharding": "zero"}, "choose from none, optimizer, parameters"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(llama, options, message):
    with pytest.raises(marey.Error, match=message):
        found(llama, **options)


def test_few_heads_of_keys_limit_the_tensor_degree(tmp_path):
    result = found(Llama(key_heads=2).write(tmp_path))
    assert max(layout["tensor"] for layout in result["layouts"]) == 2
    assert "tensor 4: it does not divide the 2 heads of keys and values" in result["ruled_out"]


def test_a_graph_of_an_earlier_release_is_refused_by_name(tmp_path):
    path = Llama().write(tmp_path) / "graphs/one.json"
    graph = json.loads(path.read_text())
    path.write_text(json.dumps(graph | {"operators": [entry | {"shapes": []} for entry in graph["operators"]]}))
    with pytest.raises(marey.Error, match="record it again with --graph"):
        found(tmp_path)
    shutil.rmtree(tmp_path / "graphs")
    with pytest.raises(marey.Error, match="has no graph"):
        found(tmp_path)


def test_the_command_prints_and_draws(tmp_path, capsys):
    options = "--world-size", 64, "--blocks", 32, "--global-batch", 512, "--bandwidth", "1600Gbit", "--no-checkpointing"
    in_process("layouts", Llama().write(tmp_path / "trace"), *options, "--plot", tmp_path / "plot.html")
    text = capsys.readouterr().out
    assert text.startswith("For 6.7B parameters and a batch of 512 on 64 ranks, the best layout is data 64")
    assert max(map(len, text.splitlines())) <= 80
    assert "bubbles and messages" in (tmp_path / "plot.html").read_text()


def train(folder, layouts):
    """Returns the layouts of DTensors whose losses differ with the graph captured and without."""
    losses = {}
    for layout in layouts:
        for graph in (True, False) if layout in ("fsdp", "tensor") else (True,):
            model, inputs = build("transformer", 32)
            step = training_step(model, inputs(8), layout, microbatches=2, optimizer="Adam")
            batch_size = 4 if layout in ("data", "fsdp") else 8
            with marey.record(folder / f"{layout}-{graph}", graph=graph, batch_size=batch_size):
                losses.setdefault(layout, set()).add(tuple(step() for _ in range(4)))
    return [layout for layout, runs in losses.items() if len(runs) > 1]


def test_a_job_that_is_already_split_gives_the_same_model(tmp_path):
    split = "data", "fsdp", "tensor", "sequence", "pipeline"
    for outcome in forked.run(train, tmp_path, ["single"]), *forked.run(train, tmp_path, split, ranks=2):
        assert (outcome.said, outcome.value) == ([], [])

    def sizes(layout):
        options = {"world_size": 2, "bandwidth": "1Gbit", "microbatch_size": 4, "chunks": 1, "checkpointing": False}
        result = marey.layouts(tmp_path / f"{layout}-True", **options).to_dict()
        peaks = {layout["name"]: layout["peak_memory_bytes"] for layout in result["layouts"]}
        return {key: result[key] for key in ("parameters", "blocks", "global_batch")} | peaks

    whole = sizes("single")
    assert (whole["parameters"], len(whole)) == (4 * (12 * 32 * 32 + 9 * 32), 3 + 5)
    for layout in split:
        assert sizes(layout) == pytest.approx(whole, rel=0.03), layout
    with pytest.raises(marey.Error, match="splits its model already"):
        marey.place(tmp_path / "fsdp-True", devices=2)


def train_linear_layers(folder):
    model, inputs = build("mlp", 512, blocks=2)
    step = training_step(model, inputs(32), "single")
    with marey.record(folder, graph=True, batch_size=32):
        for _ in range(6):
            step()


def test_the_products_inside_linear_layers_tell_what_a_copy_costs_on_a_cpu(tmp_path):
    assert forked.run(train_linear_layers, tmp_path).said == []
    free_link = {"bandwidth": "1000TB/s", "latency": "1ns"}
    layout = only(tmp_path, world_size=2, blocks=2, global_batch=64, microbatch_size=32, **free_link)
    # What is left of data parallelism is copying the gradients, which is worth 32 rows of the forward products.
    assert layout["data_communication_ns"] > 0.01 * layout["compute_ns"]


def train_on_a_shared_core(folder):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    model, inputs = build("mlp", 256, blocks=2)
    step = training_step(model, inputs(1024), "single")
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as neighbour:
        try:
            with marey.record(folder, graph=True, batch_size=1024):
                for _ in range(6):
                    step()
        finally:
            neighbour.kill()


def test_a_recording_that_waited_for_its_core_comes_with_a_warning(tmp_path):
    assert forked.run(train_on_a_shared_core, tmp_path).said == []
    warnings = marey.layouts(tmp_path, world_size=2, bandwidth="1Gbit").to_dict()["warnings"]
    assert any(warning.startswith("the job waited for a core for ") for warning in warnings), warnings


def train_others(folder):
    import torch
    import transformers
    from torch import nn

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=100, tie_word_embeddings=True)
    hugging_face, checkpointed = (transformers.LlamaForCausalLM(config) for _ in range(2))
    checkpointed.gradient_checkpointing_enable()
    convolutions = nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()) for _ in range(4)))
    tokens = torch.randint(100, (4, 16))
    for name, model, batch in [
        ("llama", hugging_face, tokens),
        ("checkpointed", checkpointed, tokens),
        ("convolutions", convolutions, torch.randn(4, 4, 8, 8)),
        ("one layer", nn.Linear(8, 8), torch.randn(4, 8)),
    ]:
        optimizer = torch.optim.Adam(model.parameters())
        with marey.record(folder / name, graph=True, batch_size=4):
            for _ in range(4):
                with torch.autocast("cpu", enabled=name == "llama"):
                    result = model(batch)
                getattr(result, "logits", result).float().square().mean().backward()
                optimizer.step()
    return sum(parameter.numel() for parameter in hugging_face.parameters())


def test_other_models_are_split_as_far_as_they_allow(tmp_path):
    parameters = forked.run(train_others, tmp_path).value

    def ask(name):
        return marey.layouts(tmp_path / name, world_size=4, bandwidth="1Gbit").to_dict()

    llama = ask("llama")
    assert (llama["parameters"], llama["blocks"]) == (parameters, 2)
    assert llama["ruled_out"][0] == "tensor 4: it does not divide the 2 heads of keys and values"
    assert not all(layout["checkpointing"] for layout in llama["layouts"])
    checkpointed = ask("checkpointed")
    assert all(layout["checkpointing"] for layout in checkpointed["layouts"])
    assert any("recorded with activation checkpointing" in warning for warning in checkpointed["warnings"])
    convolutions = ask("convolutions")
    assert convolutions["ruled_out"][0] == "tensor 2: block 0 has no pair of linear layers"
    assert {layout["pipeline"] for layout in convolutions["layouts"]} == {1, 2, 4}
    with pytest.raises(marey.Error, match="Linear has no blocks"):
        ask("one layer")
