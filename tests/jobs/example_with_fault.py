"""Runs an example with a fault planted in one rank: example_with_fault.py EXAMPLE FOLDER [options]."""

import argparse
import functools
import gc
import itertools
import os
import runpy
import sys
import time

from torch.optim.optimizer import register_optimizer_step_pre_hook

import marey

parser = argparse.ArgumentParser()
parser.add_argument("example")
parser.add_argument("folder")
parser.add_argument("--fault", choices=["host_stall", "gc"])
parser.add_argument("--culprits", default="1")
parser.add_argument("--every", type=int, default=1)
parser.add_argument("--seconds", type=float, default=0.15)
parser.add_argument("--detail", default="full")
parser.add_argument("--steps")
parser.add_argument("--full-every", type=int, default=0)
args = parser.parse_args()
steps = itertools.count(1)


def misbehave(*_):
    if next(steps) % args.every == 0:
        gc.collect() if args.fault == "gc" else time.sleep(args.seconds)


if args.fault and os.environ["RANK"] in args.culprits.split(","):
    register_optimizer_step_pre_hook(misbehave)
marey.record = functools.partial(marey.record, detail=args.detail, steps=args.steps, full_every=args.full_every)
sys.argv = [args.example, args.folder]
runpy.run_path(args.example, run_name="__main__")
