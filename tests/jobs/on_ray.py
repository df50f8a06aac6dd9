"""Analyses on a Ray cluster of two nodes, whose workers die once in each kind of task. Run it with only loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import marey
from marey import _native
from marey._analysis import ray_tasks
from marey._analysis.ray_local import offline_environment

folder = Path(sys.argv[1])
(folder / "home").mkdir()
os.environ |= offline_environment(folder / "home") | {"RAY_AUTH_MODE": "disabled"}

import ray  # noqa: E402 (it reads those variables)
from ray.cluster_utils import Cluster  # noqa: E402


def mortal(version, is_import, task):
    """The first worker of each kind dies when its files are written and its outcome is not yet sent."""
    from marey import _native

    (folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
    outcome, mark = _native.run_task(is_import, task), folder / f"killed-{'import' if is_import else 'reduction'}"
    if not mark.exists() and (not is_import or not outcome):
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return outcome


cluster = Cluster()
try:
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1", object_store_memory=80 << 20)
    engine, ray_tasks._work = f"ray:{cluster.address}", mortal
    trace = marey.open(folder / "rank*.json", engine=engine)
    trace.save(folder / "imported")
    results = {
        "stragglers": trace.stragglers(),
        "analyze": trace.analyze(),
        "what_if": trace.what_if(scale={"gemm": 0.5}),
    }
    outcome = {name: result.to_dict() for name, result in results.items()}
    words = [sys.executable, "-m", "marey", "stragglers", folder / "imported", "--engine", engine, "--json"]
    outcome["by_address"] = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
    outcome["killed"] = sorted(mark.name.removeprefix("killed-") for mark in folder.glob("killed-*"))
    outcome["nodes"] = len(list(folder.glob("node-*")))
    gone = marey.open(folder / "generated", engine=engine)
    shutil.rmtree(folder / "generated")
    try:
        gone.stragglers()
    except _native.Error as error:
        outcome["error"] = str(error)
    (folder / "outcome").write_text(json.dumps(outcome))
finally:
    ray.shutdown()
    cluster.shutdown()
