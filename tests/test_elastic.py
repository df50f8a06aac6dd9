import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import forked
import generated
import pytest
from commands import own_network

import marey

EXAMPLE = Path(__file__).parent.parent / "examples/elastic.py"


def test_the_command_plans_each_period_of_a_schedule(tmp_path):
    generated.write_job(tmp_path / "trace", 4, 6, slow=2)
    (tmp_path / "plan.csv").write_text("Time (min);Event;Rank;Like\n1,5;join;4;0\n60;leave;2;\n")
    words = "elastic", tmp_path / "trace", "--global-batch=220", "--recorded-batch-size=55"
    words += "--schedule", tmp_path / "plan.csv", "--steps-left=1000000", "--restart-cost=30s"
    text, as_json = (
        subprocess.run([sys.executable, "-m", "marey", *words, more], capture_output=True, text=True, check=True).stdout
        for more in (f"--plot={tmp_path}/plan.html", "--json")
    )
    found = json.loads(as_json)
    assert found["batch_sizes"] == pytest.approx([60, 60, 40, 60], abs=2)
    assert [[size > 0 for size in period["batch_sizes"]] for period in found["periods"]] == [
        [True] * 4,
        [True] * 5,
        [True, True, False, True, True],
    ]
    assert [period["start_ns"] / 1e9 for period in found["periods"]] == [0, 90, 3600]
    assert sum(period["steps"] for period in found["periods"]) == 1_000_000
    assert "after 90 s, rank 4 joining: restart, which gains" in text


def test_a_plan_is_no_slower_than_the_even_split_and_holds_each_rank_s_time(tmp_path):
    generated.write_job(tmp_path, 4, 6, slow=2)
    trace = marey.open(tmp_path)
    for batch in 1, 3, 4, 5, 9, 17, 220, 10_000:
        found = marey.elastic(trace, global_batch=batch, recorded_batch_size=55).to_dict()
        assert max(rank["busy_ns"] for rank in found["ranks"]) <= found["predicted_step_ns"] <= found["even_step_ns"]


def gradients_of_an_epoch(sizes, passes, workers):
    """Each step's gradient, and the samples that had any weight. The split is reversed after two steps."""
    import torch

    torch.manual_seed(0)
    layers, data = torch.nn.Linear(3, 2), torch.utils.data.TensorDataset(torch.randn(49, 3), torch.arange(49))
    model = torch.nn.parallel.DistributedDataParallel(layers) if len(sizes) > 1 else layers
    sampler, gradients, used = marey.ElasticSampler(len(data), sizes, passes, seed=3), [], []
    context = "fork" if workers else None
    loader = torch.utils.data.DataLoader(
        data, batch_sampler=sampler, num_workers=workers, multiprocessing_context=context
    )
    for (inputs, numbers), share in sampler.over(loader):
        with share.syncing(model):
            (model(inputs).square().mean() * share.weight).backward()
        used += numbers.tolist() if share.weight else []
        if share.ends_step:
            gradients += layers.weight.grad.flatten().tolist()
            model.zero_grad()
            if len(gradients) == 2 * layers.weight.numel():
                sampler.rebalance(sizes[::-1], passes[::-1])
    return gradients, used


@pytest.mark.parametrize(("sizes", "passes", "workers"), [([9, 2, 1], [4, 1, 1], 0), ([7, 5, 0], [2, 1, 0], 1)])
def test_an_unequal_split_has_the_even_one_s_gradient_and_uses_each_sample_once(sizes, passes, workers):
    expected, _ = forked.run(gradients_of_an_epoch, [12], [1], 0).value
    outcomes = forked.run(gradients_of_an_epoch, sizes, passes, workers, ranks=3)
    assert len(expected) == 5 * 6
    for outcome in outcomes:
        assert outcome.value[0] == pytest.approx(expected, abs=1e-5)
    assert sorted(number for outcome in outcomes for number in outcome.value[1]) == list(range(49))


def test_a_finished_epoch_is_followed_by_the_next():
    sampler = marey.ElasticSampler(10, [4], shuffle=False)
    assert [len(list(sampler.over(sampler))) for _ in range(3)] == [3, 3, 3]
    assert sampler.state_dict() == {"epoch": 2, "samples_done": 10}


def test_a_saved_sampler_goes_on_with_another_world_size():
    first = marey.ElasticSampler(25, [6, 4], [2, 1], rank=0, shuffle=False)
    assert len(first) == len(list(first)) == 6
    for _, share in first.over(first):
        if share.ends_step:
            break
    rest = [marey.ElasticSampler(25, [5, 3, 2], rank=rank, shuffle=False) for rank in range(3)]
    for sampler in rest:
        sampler.load_state_dict(first.state_dict())
        sampler.set_epoch(0)
    assert sorted(number for sampler in rest for batch in sampler for number in batch) == list(range(10, 25))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([4, 4], [1]), "for each"), (([0, 0],), "some samples"), (([4, -1],), "whole numbers"), (([4],), "rank 1")],
)
def test_a_split_that_cannot_run_is_refused(arguments, message):
    with pytest.raises(marey.Error, match=message):
        marey.ElasticSampler(10, *arguments, rank=1)


def distance_from_one_process(folder, epochs):
    import torch

    specification = importlib.util.spec_from_file_location("example", EXAMPLE)
    example = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(example)
    model, data = example.make_model_and_data()
    optimizer, sampler = torch.optim.SGD(model.parameters(), lr=0.5), marey.ElasticSampler(len(data), [768])
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in sampler:
            inputs, targets = data[batch]
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    saved = torch.load(folder / "checkpoint.pt")["model"]
    return max((saved[name] - value).abs().max().item() for name, value in model.state_dict().items())


@pytest.mark.alone
def test_the_example_plans_again_after_torchrun_restarts_it_with_another_node(tmp_path):
    """torchrun's store listens on every interface, so it gets a network of its own."""
    node = '"$0" -m torch.distributed.run --nnodes=1:2 --max-restarts=3 --local-addr=127.0.0.1 --rdzv-backend=c10d'
    node += " --rdzv-endpoint=127.0.0.1:29400 --rdzv-id=test --rdzv-conf=last_call_timeout=1,is_host="
    # The second node has imported torch by the time that it is wanted.
    late = "import os, time, torch.distributed.run as run\n"
    late += f"while not os.path.exists('{tmp_path}/checkpoint.pt'): time.sleep(0.05)\nrun.main()"
    joining = node.replace("-m torch.distributed.run", '-c "$3"')
    script = f'{node}1 --nproc-per-node=2 "$1" "$2" 8 &'
    script += f' {joining}0 --nproc-per-node=1 "$1" "$2" 8 && wait $!'
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    done = subprocess.run(
        [*own_network(), "sh", "-c", script, sys.executable, EXAMPLE, tmp_path, late],
        capture_output=True,
        text=True,
        env=environment,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    plans = [json.loads(sizes) for sizes in re.findall(r"Plan for \d rank\(s\): (.*)", done.stdout)]
    assert [(len(sizes), sum(sizes)) for sizes in plans] == [(2, 768), (3, 768)], done.stdout + done.stderr
    assert forked.run(distance_from_one_process, tmp_path, 8).value < 1e-5
