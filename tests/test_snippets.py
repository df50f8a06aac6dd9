"""The manual's snippets run, and print what it shows. UPDATE_EXPECT=1 writes what they print into the manual."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import manual_files
import pytest
import yaml
from commands import command, in_process, own_network
from forked import Job, Training, processes, run, wait_until
from manual import ROOT, Block, Command, blocks

import marey

# These build, install, or need a GPU. test_docs.py checks what they name, and the demo has tests of its own.
NOT_RUN = ("marey demo", "make ", "pip ", "python3 -m venv ", "source ", "nsys ")


def each(*languages: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("block", list(blocks(*languages)), ids=lambda block: block.name)


@pytest.fixture(scope="module")
def examples(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("examples")
    manual_files.write_all(folder)
    return folder


@pytest.fixture
def readers_folder(block: Block, examples: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The working folder of a reader who has come as far as this block. It lacks the traces that the block makes."""
    made = re.findall(r'(?:-o |save\("|record\(")runs/(\w+)', block.text)
    for entry in examples.iterdir():
        if entry.is_file():
            shutil.copy(entry, tmp_path)
        elif entry.name != "runs":
            (tmp_path / entry.name).symlink_to(entry)
    (tmp_path / "runs").mkdir()
    for trace in examples.glob("runs/*"):
        if trace.name not in made:
            (tmp_path / "runs" / trace.name).symlink_to(trace)
    for name, path in manual_files.PUBLIC_TRACES.items():
        if name in block.text:
            if not (manual_files.PUBLIC_DATA / path).exists():
                pytest.skip("the public traces are not beside this checkout")
            (tmp_path / name).symlink_to(manual_files.PUBLIC_DATA / path)
    for edit in blocks("diff"):
        if edit.page == block.page and edit.position < block.position:
            script = (tmp_path / edit.file).read_text()
            assert script.count(edit.side("-")) == 1, edit.text
            (tmp_path / edit.file).write_text(script.replace(edit.side("-"), edit.side("+")))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_python(folder: Path, text: str) -> None:
    import torch

    os.chdir(folder)
    model, dataset = manual_files.small_model(), torch.utils.data.TensorDataset(torch.ones(440, 8), torch.ones(440, 8))
    names = {"marey": marey, "torch": torch, "DataLoader": torch.utils.data.DataLoader, "dataset": dataset}
    names |= {"model": model, "microbatch": torch.ones(4, 8), "epochs": 1, "mean_loss": torch.nn.functional.mse_loss}
    training = Training()
    names |= {"optimizer": torch.optim.SGD(model.parameters()), "loader": range(15)}
    names |= {"train": lambda _: training.steps(1)}
    if "ElasticSampler" in text:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        torch.distributed.init_process_group("fake", rank=0, world_size=4)
    if "accelerate." in text:
        importlib.import_module("torch.distributed.pipelining")
        names["accelerate"] = importlib.import_module("accelerate")
    exec(text, names | ({"trace": marey.open("runs/a")} if os.path.exists("runs/a") else {}))


@each("python")
def test_a_python_snippet_runs(block: Block, readers_folder: Path) -> None:
    assert run(run_python, readers_folder, block.text).said == []


@each("sql")
def test_a_query_finds_rows(block: Block, readers_folder: Path) -> None:
    if ".parquet" in block.text:
        assert duckdb.sql(block.text).fetchall()
    else:
        assert marey.open("runs/a").sql(block.text).num_rows or marey.open("runs/model").sql(block.text).num_rows


def keep_stepping(folder: Path) -> None:
    with marey.record(folder):
        while True:
            time.sleep(0.01)
            marey.step()


def run_apart(words: list[str]) -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = command(*words, before=own_network() if {"torchrun", "ray"} & set(words) else (), PATH=path)
    assert (done.returncode, "marey:" in done.stderr) == (0, False), done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def record(tmp_path_factory: pytest.TempPathFactory) -> Callable[[list[str]], None]:
    """Runs `marey record`. If the same script was recorded in the same way before, it copies that trace."""
    earlier: dict[tuple[str, ...], Path] = {}

    def record(words: list[str]) -> None:
        output = words[words.index("-o") + 1]
        job = (Path(words[-1]).read_text(), *(word for word in words if word != output))
        if job in earlier:
            shutil.copytree(earlier[job], output)
            return
        run_apart(words)
        trace = marey.open(output)
        assert (trace.warnings, len(processes(output))) == ([], 2 if "torchrun" in words else 1)
        assert trace.steps.num_rows >= 2
        earlier[job] = shutil.copytree(output, tmp_path_factory.mktemp("recorded") / "trace")

    return record


def run_line(line: str, record: Callable[[list[str]], None], capsys: pytest.CaptureFixture[str]) -> str:
    """What it prints."""
    program, *words = shlex.split(line, comments=True)
    if program == "cp":
        shutil.copy(ROOT / words[0], words[1])
        return ""
    assert program == "marey", line
    if words[0] == "record":
        record(words)
        return ""
    if "runs/live" in words:
        with Job(keep_stepping, Path("runs/live").absolute()):
            wait_until(lambda: any((it["progress"] or {}).get("step_ns") for it in processes("runs/live")))
            return run_apart(words)
    if "ray" in words or words[0] == "doctor":
        return run_apart(words)
    assert not in_process(*words), "the exit code"
    return capsys.readouterr().out


def commands_to_run(block: Block) -> list[Command]:
    return [typed for typed in block.commands() if not typed.line.startswith(NOT_RUN)]


def shell_blocks() -> Iterator[Block]:
    return filter(commands_to_run, blocks("sh", "console"))


@pytest.mark.parametrize("block", list(shell_blocks()), ids=lambda block: block.name)
@pytest.mark.usefixtures("readers_folder")
def test_commands_run_and_print_what_is_shown(block: Block, record, capsys: pytest.CaptureFixture[str]) -> None:
    for typed in commands_to_run(block):
        printed = run_line(typed.line, record, capsys)
        if typed.shown is None:
            continue
        if os.environ.get("UPDATE_EXPECT"):
            typed.rewrite(typed.as_it_would_be_shown(printed))
        else:
            assert typed.shown == typed.as_it_would_be_shown(printed), typed.line


def test_the_tutorials_traces_are_of_the_script_as_it_is(examples: Path) -> None:
    script = (ROOT / "examples/train.py").read_text().splitlines()
    result = marey.open(examples / "runs/slow").analyze().to_dict()
    straggler, bottleneck = result["findings"][0]["where"][0], result["bottlenecks"][0]["where"][0]
    assert "statistics.pstdev" in script[straggler["line"] - 1]
    assert "time.sleep" in script[bottleneck["line"] - 1]


@each("c")
def test_a_c_snippet_is_recorded(block: Block, tmp_path: Path) -> None:
    include, _, loop = block.text.partition("\n")
    program = (
        f"{include}\nvoid load(int b) {{}}\nvoid train(int b) {{}}\nint main() {{ int steps = 3, batch = 0; {loop} }}"
    )
    compiler = ["cc", f"-I{marey.get_include()}", "-o", tmp_path / "program", "-xc", "-", "-ldl"]
    subprocess.run(compiler, input=program, text=True, check=True)
    run_apart(["record", "-o", str(tmp_path / "run"), "--", str(tmp_path / "program")])
    assert marey.open(tmp_path / "run").spans["kind"].to_pylist() == ["data_loading"] * 3


@each("sbatch")
def test_a_batch_script_records_with_stand_ins_for_the_launchers(block: Block, tmp_path: Path) -> None:
    launchers = {
        "srun": 'exec "$@"',
        "marey": f'exec {sys.executable} -m marey "$@"',
        "torchrun": f'exec {sys.executable} -c "import marey; marey.step(); marey.step()"',
    }
    for name, text in launchers.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    script = block.text.replace("/tmp/marey", str(tmp_path / "spool"))
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    subprocess.run(["bash", "-euc", script], cwd=tmp_path, env=os.environ | variables, check=True)
    assert marey.open(tmp_path / "runs/7").steps.num_rows == 1


@each("yaml")
def test_a_pod_sets_known_variables_and_mounts_its_spool(block: Block) -> None:
    pod = yaml.safe_load(block.text)
    [container], [volume] = pod["containers"], pod["volumes"]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    assert set(variables) <= set(re.findall(r"MAREY_\w+", command("record", "--help").stdout))
    assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": variables["MAREY_SPOOL"]}]


def test_no_block_escapes_these_tests() -> None:
    """test_explain.py runs the diffs of rules.md. Plain text is for diagrams and for work on marey itself."""
    for block in blocks():
        if block.language == "text":
            assert block.page.stem in ("architecture", "contributing", "format"), block.name
        elif block.language == "diff":
            assert block.page.stem in ("rules", "tutorial"), block.name
        elif block.language == "csv":
            assert any(block.file in shell.text for shell in shell_blocks()), block.name
        else:
            assert block.language in ("python", "sql", "sh", "console", "c", "sbatch", "yaml"), block.name
