"""Runs the command line."""

import os
import shutil
import subprocess
import sys

import pytest

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def command(*words, before=(), **env):
    words = [*before, sys.executable, "-m", "marey", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, env={**os.environ, **ON_LOOPBACK, **env}, timeout=280)


def in_process(*words):
    """Runs a command in this process, which is much quicker. A refusal is raised as `marey.Error`."""
    from marey._cli import app

    return app(list(map(str, words)), standalone_mode=False)


def own_network():
    """What goes before a command whose servers listen on every interface, so that it has only loopback."""
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    if not shutil.which("ip") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here")
    return [*isolated, 'ip link set lo up && exec "$@"', "sh"]
