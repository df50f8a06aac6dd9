"""Runs the command line."""

import subprocess
import sys


def command(*words):
    return subprocess.run([sys.executable, "-m", "marey", *map(str, words)], capture_output=True, text=True)
