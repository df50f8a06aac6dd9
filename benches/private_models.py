"""Runs the benchmarks of models that only Rust can reach, in `analyzers/plan/src/model/accuracy/`."""

import os
import subprocess
from pathlib import Path


def meets_target(name: str, data: Path) -> bool:
    cargo = ["cargo", "test", "--quiet", "-p", "marey-plan", "--lib", "--", "--ignored", "--nocapture"]
    environment = os.environ | {"MAREY_BENCH_DATA": str(data.resolve())}
    print(flush=True)
    return subprocess.run([*cargo, f"accuracy::{name}"], cwd=Path(__file__).parent, env=environment).returncode == 0
