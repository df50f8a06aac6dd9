"""Real training stacks, unchanged."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
from commands import command, own_network
from forked import Training, column, processes, rows, run

import marey

JOBS = Path(__file__).parent / "jobs"


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_framework_gets_its_own_steps_checkpoints_and_evaluations_and_logs_the_figures(tmp_path, framework):
    folder, job = tmp_path / "trace", [sys.executable, JOBS / "frameworks.py", framework, tmp_path / "saved"]
    done = command("record", "-o", folder, "--", *job, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    assert (done.returncode, "marey:" in done.stderr) == (0, False), done.stderr
    first, resumed = (marey.open(folder, attempt=attempt) for attempt in (0, 1))
    assert [trace.steps["step"].to_pylist() for trace in (first, resumed)] == [[0, 1, 2, 3, 4, 5], [4, 5, 6, 7]]
    backward = [row["step"] for row in first.spans.to_pylist() if row["name"] == "AddmmBackward0"]
    assert Counter(backward) == dict.fromkeys(range(6), 2)
    steps = first.steps.to_pylist()
    assert [row["step"] for row in steps if row["checkpoint_ns"]] == [4]
    assert [row["step"] for row in steps if row["evaluation_ns"]] == [3]
    analysis = resumed.analyze().to_dict()
    assert [(it["first_step"], it["repeated_steps"]) for it in analysis["wall_time"]["restarts"]] == [(4, 2)]
    assert not any("loader" in warning for warning in analysis["warnings"])
    assert any(b"marey/step_seconds" in file.read_bytes() for file in tmp_path.glob("saved/**/events.out.*"))


def compiled_sharded_and_checkpointed(folder):
    import torch
    from torch import nn
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def train():
        torch.manual_seed(0)
        blocks = [checkpoint_wrapper(nn.Sequential(nn.Linear(16, 16), nn.GELU())) for _ in range(2)]
        model = nn.Sequential(*blocks)
        for block in model:
            block.compile()
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(8):
            loss = model(torch.randn(8, 16)).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    mesh = init_device_mesh("cpu", (2,))
    with marey.record(folder):
        recorded = train()
    return recorded == train()


def test_inductor_fsdp2_and_activation_checkpointing_together(tmp_path):
    folder, env = tmp_path / "trace", {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    # Otherwise Inductor first compiles a program for each set of vector instructions, to see which work.
    env["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
    outcomes = run(compiled_sharded_and_checkpointed, folder, ranks=2, env=env)
    assert [(outcome.value, outcome.said) for outcome in outcomes] == [(True, [])] * 2
    steps = rows(folder, "steps", rank=0)
    assert column("step", steps) == list(range(8))
    assert [row["step"] for row in steps if row["compilation_ns"] + row["recompilation_ns"]] == [0]
    spans = rows(folder, "spans", rank=0, step=5)
    regions = [row for row in spans if row["name"].startswith("Torch-Compiled Region")]
    assert column("module", regions) == ["0", "1"]
    assert [row["module"] for row in spans if row["name"] == "CompiledFunctionBackward"] == ["1", "0"]
    path = marey.open(folder).critical_path().to_dict()
    assert {"0", "1"} <= {entry["name"] for entry in path["modules"]}
    computing = {it["name"] for step in path["steps"] for it in step["segments"] if it["kind"] == "compute"}
    assert {"CompiledFunction", "CompiledFunctionBackward"} <= computing


def interrupted(folder, saved, detail):
    import io

    import torch
    from torch import save
    from torch.utils.data import DataLoader

    training, teacher = Training(), torch.nn.Linear(1, 1)
    double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
    with marey.record(folder, detail=detail):
        for step in range(14):
            teacher.eval()
            double(torch.ones(3 if step < 4 else 5))
            save(1, saved if step == 6 else io.BytesIO())
            if step in (2, 8):
                training.model.eval()
                list(DataLoader(range(3)) if step == 8 else [])
                training.model.train()
            if step == 11:
                training.model.eval()
                for _ in DataLoader(range(1)):
                    training.model.train(mode=True)
            training.steps(1)


@pytest.mark.parametrize("detail", ["light", "full"])
def test_compilation_checkpoints_and_evaluation_are_kinds_at_both_levels(tmp_path, detail):
    folder = tmp_path / "trace"
    assert run(interrupted, folder, tmp_path / "saved", detail).said == []
    trace = marey.open(folder)
    wall_time = trace.analyze().to_dict()["wall_time"]
    for kind, step in {"compilation": 0, "recompilation": 4, "checkpoint": 6, "evaluation": 8}.items():
        (span,) = rows(folder, "spans", kind=kind)
        assert (span["step"], span["duration_ns"]) == (step, wall_time[f"{kind}_ns"])
    warm_up = trace.analyze().to_dict()["warm_up_steps"]
    assert warm_up == list(range(len(warm_up))) != []
    lengths = column("duration_ns", rows(folder, "steps"))[len(warm_up) :]
    assert (wall_time["mean_step_ns"], wall_time["p99_step_ns"]) == (sum(lengths) // len(lengths), max(lengths))
    assert f"over {len(set(range(14)) - {*warm_up, 4, 6, 8})} steps" in str(trace.analyze())
    if detail == "full":
        assert set(column("module", rows(folder, "spans", name="aten::mul", step=5))) >= {"Torch-Compiled Region: 0/1"}


def test_an_asynchronous_checkpoints_helper_is_no_rank(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"""
import torch, torch.distributed as dist, marey
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, async_save
if __name__ == "__main__":
    dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
    async_save({{"w": torch.ones(9)}}, checkpoint_id="{tmp_path}/saved",
               async_checkpointer_type=AsyncCheckpointerType.PROCESS).result()
    marey.step()
""")
    folder = tmp_path / "trace"
    done = command("record", "-o", folder, "--", sys.executable, script, before=own_network(), MASTER_ADDR="127.0.0.1")
    assert (done.returncode, "marey:" in done.stderr) == (0, False), done.stderr
    assert (tmp_path / "saved/.metadata").exists()
    assert len(processes(folder)) == 1
    assert rows(folder, "steps")[0]["checkpoint_ns"] > 0


def counting(folder, options):
    with marey.record(folder, **options):
        Training().steps(30)


@pytest.mark.parametrize(("options", "restarts"), [({"steps": "10:20"}, 0), ({"first_step": 10}, 1)])
def test_a_later_window_of_another_run_is_no_restart(tmp_path, options, restarts):
    run(counting, tmp_path, {})
    run(counting, tmp_path, options)
    assert len(marey.open(tmp_path).analyze().to_dict()["wall_time"]["restarts"]) == restarts


@pytest.mark.alone
def test_a_restart_under_torchrun_has_its_attempts_step_numbers_and_lost_time(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-id=job"]
    folder, job = tmp_path / "trace", [*torchrun, JOBS / "restarting.py", tmp_path / "saved"]
    done = command("record", "-o", folder, "--detail=light", "--", *job, before=own_network())
    assert done.returncode == 0, done.stderr
    died, resumed = (
        [row for row in marey.open(folder, attempt=attempt).steps.to_pylist() if row["rank"] == 0] for attempt in (0, 1)
    )
    assert [column("step", steps) for steps in (died, resumed)] == [list(range(17)), list(range(10, 25))]
    wall_time = json.loads(command("analyze", folder, "--json").stdout)["wall_time"]
    (restart,) = wall_time["restarts"]
    assert (restart["attempt"], restart["first_step"], restart["repeated_steps"]) == (1, 10, 7)
    # From the moment that step 10 first began until it began again, nothing was gained.
    assert wall_time["restart_ns"] == pytest.approx(resumed[0]["start_ns"] - died[10]["start_ns"], rel=0.05)
    assert restart["repeated_ns"] == pytest.approx(sum(column("duration_ns", died[10:])), rel=0.1)
    assert wall_time["checkpoint_ns"] > 0
    assert "1 restart, with 7 steps done again" in command("analyze", folder).stdout


def stand_in_for_deepspeed(folder, trains):
    """The real one compiles a library at its first use, which takes a minute."""
    package = folder / "deepspeed"
    (package / "runtime").mkdir(parents=True)
    (package / "__init__.py").write_text("__version__ = '0.20'")
    (package / "runtime/engine.py").write_text("class DeepSpeedEngine:\n    def step(self, step): return step")
    sys.path.insert(0, str(folder))
    with marey.record(folder / "trace"):
        from deepspeed.runtime.engine import DeepSpeedEngine

        assert not trains or DeepSpeedEngine().step(step=3) == 3


@pytest.mark.parametrize(("trains", "version"), [(True, "0.20"), (False, None)])
def test_deepspeed_is_noted_only_where_it_trains(tmp_path, trains, version):
    run(stand_in_for_deepspeed, tmp_path, trains)
    assert processes(tmp_path / "trace")[0]["versions"].get("deepspeed") == version
