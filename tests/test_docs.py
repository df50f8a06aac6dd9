"""The manual's snippets run and print what it shows, its links lead somewhere, and it names all that is public."""

import importlib
import itertools
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import duckdb
import pytest
import typer
from clusters import Cluster
from commands import command, own_network
from forked import Job, Training, processes, run, wait_until
from llama import Llama
from test_import_nsys import small as small_nsys_export

import marey
from marey._cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC_JOBS = ROOT.parent / "shared/data/kineto/jobs"
COMMANDS = typer.main.get_command(app).commands
# The demo has tests of its own. The others build, install, or need a GPU.
NOT_RUN = ("marey demo", "make ", "pip ", "nsys ")
# The figures that these print come from a real job's timing, so only the words around them are compared.
TIMED = ("marey place",)
# Its layers take far longer than a hop between devices, so that `place` always splits them.
TRAIN = """
import os, torch
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.ones(15, 512, 256)):
    model(batch).sum().backward()
    optimizer.step()
"""
SERVE = "from data import Reader\ndef serve(): next(Reader())\nserve()\nserve()\n"


def blocks(*languages):
    """The name and the text of each fenced block in one of these languages."""
    for page in PAGES:
        for number, (language, text) in enumerate(re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)):
            if not language and text.startswith("$ "):
                language = "console"
            elif not language and re.search(r"^marey [a-z-]+ ", text):
                language = "sh"
            if language in languages:
                yield f"{page.stem}-{number}", text


def typed_lines(text):
    """Each command of a block, with the output that is shown after it."""
    text = text.replace("\\\n", " ")
    if text.startswith("$ "):
        return [tuple(entry.split("\n", 1)) for entry in re.split(r"^\$ ", text, flags=re.M)[1:]]
    return [(line, "") for line in text.splitlines() if line and not line.startswith("#")]


def shell_cases():
    for name, text in blocks("sh", "console"):
        lines = [(line, shown) for line, shown in typed_lines(text) if not line.startswith(NOT_RUN)]
        if lines:
            yield pytest.param(lines, id=name)


def small_model():
    import torch

    return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))


def record_model(folder):
    import torch

    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with marey.record(folder, graph=True):
        for _ in range(8):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()


def shared_speeds():
    resnet, language_model = "ResNet-50 (batch size 32)", "LM (batch size 20)"
    speeds = dict.fromkeys(itertools.product([resnet, language_model, "A3C", "CycleGAN"], repeat=2), 0.3)
    speeds |= {(resnet, language_model): 0.44, (language_model, resnet): 0.44}
    return speeds | {("A3C", "CycleGAN"): 0.643, ("CycleGAN", "A3C"): 0.71}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """All the files that the manual speaks of."""
    folder = tmp_path_factory.mktemp("examples")
    for name, kernels in {"a": 4, "b": 5, "main": 4, "branch": 4, "batch32": 4, "batch64": 8}.items():
        Cluster(4, 30, kernels=kernels, slow=1).write(folder / "runs" / name)
        for file in folder.glob(f"runs/{name}/processes/*"):
            process = json.loads(file.read_text()) | {
                "batch_size": 8 * kernels,
                "devices": [{"index": 0, "name": "NVIDIA A100"}],
            }
            file.write_text(json.dumps(process))
    shutil.copytree(folder / "runs/a", folder / "run")
    run(record_model, folder / "runs/model")
    Llama(8192, 64, 28672, 4096, key_heads=8).write(folder / "runs/llama")
    (folder / "logs").mkdir()
    marey.open(folder / "runs/a").export(folder / "logs/job.pt.trace.json.gz")
    shutil.copytree(folder / "logs", folder / "dumps")
    Cluster(8, 14, layers=1, kernels=1).write(folder / "profiles")
    shutil.copy(folder / "logs/job.pt.trace.json.gz", folder / "job.json.gz")
    small_nsys_export().save(folder / "node0.sqlite")
    for side, turn in itertools.product(["main", "branch"], "123"):
        (folder / f"{side}-{turn}").symlink_to(f"runs/{side}")
    speeds = [f"{job},{partner},{speed}" for (job, partner), speed in shared_speeds().items()]
    (folder / "speeds.csv").write_text("\n".join(["job,partner,speed", *speeds]))
    (folder / "plan.csv").write_text(re.search(r"```csv\n(.*?)```", (ROOT / "docs/elastic.md").read_text(), re.S)[1])
    (folder / "train.py").write_text(TRAIN)
    (folder / "serve.py").write_text(SERVE)
    (folder / "data.py").write_text("class Reader:\n    def __next__(self): return 1\n")
    return folder


def run_python(folder, text):
    import torch
    import torch.distributed.pipelining
    import torch.testing._internal.distributed.fake_pg

    os.chdir(folder)
    model, dataset = small_model(), torch.utils.data.TensorDataset(torch.ones(440, 8), torch.ones(440, 8))
    names = {"marey": marey, "torch": torch, "DataLoader": torch.utils.data.DataLoader, "dataset": dataset}
    names |= {"model": model, "microbatch": torch.ones(4, 8), "epochs": 1, "mean_loss": torch.nn.functional.mse_loss}
    training = Training()
    names |= {
        "optimizer": torch.optim.SGD(model.parameters()),
        "loader": range(15),
        "train": lambda _: training.steps(1),
    }
    if "ElasticSampler" in text:
        torch.distributed.init_process_group("fake", rank=0, world_size=4)
    if "accelerate." in text:
        names["accelerate"] = importlib.import_module("accelerate")
    exec(text, names | ({"trace": marey.open("runs/a")} if os.path.exists("runs/a") else {}))


def keep_stepping(folder):
    import time

    with marey.record(folder):
        while True:
            time.sleep(0.01)
            marey.step()


def run_line(line):
    words = shlex.split(line, comments=True)
    assert words[0] == "marey", line
    if "runs/live" in words:
        with Job(keep_stepping, Path("runs/live").absolute()):
            wait_until(lambda: any((it["progress"] or {}).get("step_ns") for it in processes("runs/live")))
            return command(*words[1:])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return command(*words[1:], before=own_network() if {"torchrun", "ray"} & set(words) else (), PATH=path)


@pytest.fixture(scope="module")
def run_or_repeat(tmp_path_factory):
    """`run_line`, except that a torchrun line which several pages show is run once, and its trace copied after that."""
    earlier = {}

    def run_or_repeat(line):
        if "-- torchrun" not in line:
            return run_line(line)
        output = re.search(r"-o (\S+)", line)[1]
        if line in earlier:
            done, trace = earlier[line]
            shutil.copytree(trace, output)
            return done
        done = run_line(line)
        if done.returncode == 0:
            earlier[line] = done, shutil.copytree(output, tmp_path_factory.mktemp("recorded") / "trace")
        return done

    return run_or_repeat


def copy_examples(examples, folder, text):
    """Leaves out the traces that the text makes."""
    made = re.findall(r'(?:-o |save\("|record\(")(runs/\w+)', text)
    shutil.copytree(
        examples,
        folder,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=lambda at, names: [it for it in names if f"{Path(at).name}/{it}" in made],
    )


@pytest.mark.parametrize("text", [pytest.param(text, id=name) for name, text in blocks("python")])
def test_a_python_snippet_runs(examples, tmp_path, text):
    copy_examples(examples, tmp_path, text)
    assert run(run_python, tmp_path, text).said == []


@pytest.mark.parametrize("text", [pytest.param(text, id=name) for name, text in blocks("sql")])
def test_a_query_finds_rows(examples, monkeypatch, text):
    monkeypatch.chdir(examples)
    if ".parquet" in text:
        assert duckdb.sql(text).fetchall()
    else:
        assert marey.open("runs/a").sql(text).num_rows or marey.open("runs/model").sql(text).num_rows


def words_of(output):
    """Without figures, their units, the endings of plurals and quoted names."""
    return " ".join(re.sub(r'"[^"]*"|\d[\d.]*(\s(\w?s|\w?B)\b)?|s\b', "", output).split())


@pytest.mark.parametrize("lines", list(shell_cases()))
def test_commands_run_and_print_what_is_shown(examples, run_or_repeat, tmp_path, monkeypatch, lines):
    copy_examples(examples, tmp_path, "\n".join(line for line, _ in lines))
    monkeypatch.chdir(tmp_path)
    for line, shown in lines:
        for job in re.findall(r"resnet50-workers-\d", line):
            if not PUBLIC_JOBS.exists():
                pytest.skip("the public traces are not beside this checkout")
            Path(job).symlink_to(PUBLIC_JOBS / job)
        done = run_or_repeat(line)
        assert (done.returncode, "marey:" in done.stderr) == (0, False), f"{line}\n{done.stderr}"
        printed, shown = done.stdout, shown.removesuffix("...\n")
        if line.startswith(TIMED):
            printed, shown = words_of(printed), words_of(shown)
        # The manual may leave out the end.
        assert printed[: len(shown)] == shown, done.stdout


def test_the_make_targets_that_are_named_exist():
    lines = [line for _, text in blocks("sh", "console") for line, _ in typed_lines(text)]
    named = {line.split()[1] for line in lines if line.startswith("make ")}
    assert {"demo", "test"} <= named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_command_option_and_public_name_is_in_the_manual():
    manual, reference = "".join(page.read_text() for page in PAGES), (ROOT / "docs/python.md").read_text()
    options = {option for it in COMMANDS.values() for parameter in it.params for option in parameter.opts[:1]}
    wanted = [f"marey {name}" for name in COMMANDS] + [it for it in options if it.startswith("--") and it != "--output"]
    assert [words for words in wanted if words not in manual] == []
    names = [f"marey.{name}" for name in marey.__all__] + [f"trace.{it}" for it in vars(marey.Trace) if it[0] != "_"]
    assert [name for name in names if name not in reference] == []


def test_help_fits_80_columns_and_a_pipe():
    for words in [], ["record"], ["predict"]:
        done = command(*words, "--help", COLUMNS="80")
        assert (done.returncode, "\x1b" in done.stdout) == (0, False)
        assert re.findall(r"[{}]|<[a-z]|\.{4}|[a-z,]\.\.\.", done.stdout) == []
        assert max(map(len, done.stdout.splitlines())) <= 80
    assert command("--version").stdout == f"marey {marey.__version__}\n"
