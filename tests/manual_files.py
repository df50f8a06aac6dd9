"""Makes the files that the manual's snippets speak of.

What the manual prints must not depend on timing, so its traces are generated or stored. The stored ones are the three
that docs/tutorial.md records. To renew them, follow the tutorial on an idle machine, pack them with
`tar -cJf tutorial.tar.xz runs`, and run test_docs.py with UPDATE_EXPECT=1.
"""

import itertools
import json
import shutil
from pathlib import Path

from clusters import Cluster
from forked import run
from llama import Llama
from manual import ROOT, blocks
from test_import_nsys import small as small_nsys_export

import marey

PUBLIC_DATA = ROOT.parent / "shared/data"
# By the names that the manual gives them.
PUBLIC_TRACES = {
    "resnet50-workers-0": "kineto/jobs/resnet50-workers-0",
    "resnet50-workers-4": "kineto/jobs/resnet50-workers-4",
    "lock_gil_1st": "flight-recorder/lock_gil_1st",
}
SCRIPTS = {
    "model.py": (
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "for batch in torch.ones(5, 4, 8):\n"
        "    model(batch).sum().backward()\n"
        "    optimizer.step()\n"
    ),
    "pretrain.py": "import marey\nfor _ in range(5): marey.step()\n",
    "serve.py": "from data import Reader\ndef serve(): next(Reader())\nserve()\nserve()\n",
    "data.py": "class Reader:\n    def __next__(self): return 1\n",
}


def write_all(folder: Path) -> None:
    _write_generated_traces(folder)
    _write_other_profilers_files(folder)
    shutil.unpack_archive(ROOT / "tests/fixtures/tutorial.tar.xz", folder)
    run(_record_model, folder / "runs/model")
    _write_shared_speeds(folder / "speeds.csv")
    # What it prints is compared on the stored traces, so a few steps are enough here.
    (folder / "train.py").write_text((ROOT / "examples/train.py").read_text().replace("= 30,", "= 6,"))
    for name, text in (SCRIPTS | {block.file: block.text for block in blocks("csv")}).items():
        (folder / name).write_text(text)


def small_model():
    import torch

    return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))


def _write_generated_traces(folder: Path) -> None:
    for name, kernels in {"a": 4, "batch64": 8}.items():
        Cluster(4, 30, kernels=kernels, slow=1).write(folder / "runs" / name)
        for file in folder.glob(f"runs/{name}/processes/*"):
            details = {"batch_size": 8 * kernels, "devices": [{"index": 0, "name": "NVIDIA A100"}]}
            file.write_text(json.dumps(json.loads(file.read_text()) | details))
    repeats = [f"{side}-{turn}" for side, turn in itertools.product(["main", "branch"], "123")]
    for name in "run", "runs/main", "runs/branch", "runs/batch32", *repeats:
        (folder / name).symlink_to(folder / "runs/a")
    Cluster(2, 400, layers=1, kernels=8, slower_from=250).write(folder / "runs/overnight")
    Llama(8192, 64, 28672, 4096, key_heads=8).write(folder / "runs/llama")
    Llama(1024, 8, 4096, blocks=8).write(folder / "runs/blocks")


def _write_other_profilers_files(folder: Path) -> None:
    (folder / "logs").mkdir()
    marey.open(folder / "runs/a").export(folder / "logs/job.pt.trace.json.gz")
    small_nsys_export().save(folder / "node0.sqlite")


def _record_model(folder: Path) -> None:
    import torch

    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with marey.record(folder, graph=True):
        for _ in range(8):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()


def _write_shared_speeds(file: Path) -> None:
    resnet, language_model = "ResNet-50 (batch size 32)", "LM (batch size 20)"
    speeds = dict.fromkeys(itertools.product([resnet, language_model, "A3C", "CycleGAN"], repeat=2), 0.3)
    speeds |= {(resnet, language_model): 0.44, (language_model, resnet): 0.44}
    speeds |= {("A3C", "CycleGAN"): 0.643, ("CycleGAN", "A3C"): 0.71}
    rows = [f"{job},{partner},{speed}" for (job, partner), speed in speeds.items()]
    file.write_text("\n".join(["job,partner,speed", *rows]))
