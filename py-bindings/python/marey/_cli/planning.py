"""`predict`, `layouts`, `elastic`, `place` and `colocate`."""

from __future__ import annotations

import csv
import json
import os
import sys
from typing import Any, cast

import click

from marey import _native
from marey._analysis.results import Result
from marey._analysis.trace import open as open_trace
from marey._cli import options
from marey._cli.help import Argument, Command
from marey._cli.printing import drawing, show
from marey._common import outputs
from marey._common.bucket_urls import bucket_address
from marey._common.paths import local_path
from marey._plan import inputs, schemas
from marey._plan.colocate import colocate as plan_colocation
from marey._plan.elastic import elastic as plan_batches
from marey._plan.layouts import layouts as plan_layouts
from marey._plan.place import place as plan_placement
from marey._plan.predict import predict as predict_steps

_plot = click.option("--plot", metavar="FILE.html", help="Also draw the result into this page.")
_gpu_table = click.option("--gpu-table", metavar="FILE", help="More GPUs, in the form of `predict --list-gpus`.")
_recorded_batch_size = click.option(
    "--recorded-batch-size", metavar="LIST", help="The batch size of each trace, if they do not say."
)


def _list_gpus(ctx: click.Context, _option: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        writer = csv.DictWriter(sys.stdout, [field.name for field in schemas.GPUS.fields], lineterminator="\n")
        writer.writeheader()
        writer.writerows(json.loads(_native.built_in_gpus()))
        ctx.exit()


@click.command("predict", cls=Command)
@click.argument(
    "source",
    cls=Argument,
    nargs=-1,
    required=True,
    metavar="TRACE...",
    help="Traces of one job, or a CSV file of its step times.",
)
@click.option("--world-size", metavar="N", help="Ranks. A list, here or below, is a sweep: 8,16,32.")
@click.option("--nodes", metavar="N", help="Machines that those ranks are on.")
@click.option("--batch-size", metavar="N", help="Samples for each rank and step.")
@click.option("--microbatches", metavar="N", help="A pipeline's microbatches in a step.")
@click.option("--gpu", metavar="NAME", help="Another GPU, such as H100.")
@click.option("--bandwidth", metavar="RATE", help="The outermost link, each way, such as 100Gbit.")
@click.option("--latency", metavar="TIME", help="One hop on that link, such as 5us.")
@click.option("--bucket-size", metavar="SIZE", help="DDP's buckets, such as 25MiB.")
@click.option("--strategy", metavar="NAME", help="ring, tree or parameter_server.")
@click.option("--configs", metavar="FILE", help="A CSV file with a configuration in each row.")
@_gpu_table
@click.option(
    "--list-gpus", is_flag=True, is_eager=True, expose_value=False, callback=_list_gpus, help="Print the table of GPUs."
)
@_recorded_batch_size
@click.option("--recorded-gpu", metavar="NAME", help="The GPU of the traces, if they do not say.")
@options.attempt
@options.steps
@_plot
@options.as_json
def predict(
    source: tuple[str, ...],
    world_size: str | None,
    nodes: str | None,
    batch_size: str | None,
    microbatches: str | None,
    gpu: str | None,
    bandwidth: str | None,
    latency: str | None,
    bucket_size: str | None,
    strategy: str | None,
    configs: str | None,
    gpu_table: str | None,
    recorded_batch_size: str | None,
    recorded_gpu: str | None,
    attempt: int | None,
    steps: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Predict the step time on more ranks, with another batch, GPU or network."""
    page = _checked_page(plot, *source, configs, gpu_table)
    result = predict_steps(
        source if any(map(inputs.is_table, source)) else inputs.open_traces(source, attempt),
        world_size=world_size,
        nodes=nodes,
        batch_size=batch_size,
        microbatches=microbatches,
        gpu=gpu,
        bandwidth=bandwidth,
        latency=latency,
        bucket_size=bucket_size,
        strategy=strategy,
        configs=configs,
        gpu_table=gpu_table,
        recorded_batch_size=recorded_batch_size,
        recorded_gpu=recorded_gpu,
        steps=steps,
    )
    _present(result, page, as_json)


@click.command("layouts", cls=Command)
@click.argument("trace", cls=Argument, metavar="TRACE", help="A trace that was recorded with --graph.")
@click.option("--world-size", type=int, required=True, metavar="N", help="The ranks to lay the job out on.")
@click.option("--nodes", type=int, metavar="N", help="Machines that they are on. Default: 8 GPUs in each.")
@click.option("--global-batch", type=int, metavar="N", help="Samples in a step. Default: as recorded.")
@click.option("--blocks", type=int, metavar="N", help="The whole model's blocks, if fewer were recorded.")
@click.option("--gpu", metavar="NAME", help="Another GPU, such as H100.")
@click.option("--memory", metavar="SIZE", help="What the allocator may fill of one device.")
@click.option("--bandwidth", metavar="RATE", help="A node's whole link, each way, such as 3200Gbit.")
@click.option("--gpu-bandwidth", metavar="RATE", help="Between the GPUs of a node, each way.")
@click.option("--latency", metavar="TIME", help="One hop on a node's link, such as 5us.")
@click.option("--tensor", type=int, metavar="N", help="Only this tensor degree.")
@click.option("--pipeline", type=int, metavar="N", help="Only this pipeline degree.")
@click.option("--sharding", metavar="NAME", help="Only none, optimizer or parameters.")
@click.option("--microbatch-size", type=int, metavar="N", help="Only this many samples in a pass.")
@click.option("--chunks", type=int, metavar="N", help="Only this many stages on a rank. 1 is plain 1F1B.")
@click.option(
    "--checkpointing/--no-checkpointing", default=None, help="Only with, or without, activation checkpointing."
)
@click.option(
    "--sequence-parallel/--no-sequence-parallel", default=None, help="Default: on, for a model with attention."
)
@click.option(
    "--loss-parallel/--no-loss-parallel", default=None, help="Default: on. Without it, split logits are gathered."
)
@_gpu_table
@click.option("--recorded-batch-size", type=int, metavar="N", help="The trace's batch size, if it does not say.")
@click.option("--recorded-gpu", metavar="NAME", help="The trace's GPU, if it does not say.")
@options.attempt
@options.steps
@_plot
@options.as_json
def layouts(
    trace: str,
    world_size: int,
    nodes: int | None,
    global_batch: int | None,
    blocks: int | None,
    gpu: str | None,
    memory: str | None,
    bandwidth: str | None,
    gpu_bandwidth: str | None,
    latency: str | None,
    tensor: int | None,
    pipeline: int | None,
    sharding: str | None,
    microbatch_size: int | None,
    chunks: int | None,
    checkpointing: bool | None,
    sequence_parallel: bool | None,
    loss_parallel: bool | None,
    gpu_table: str | None,
    recorded_batch_size: int | None,
    recorded_gpu: str | None,
    attempt: int | None,
    steps: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Choose data, tensor and pipeline degrees for a model and its batch."""
    page = _checked_page(plot, trace, gpu_table)
    result = plan_layouts(
        open_trace(trace, attempt=attempt),
        world_size=world_size,
        nodes=nodes,
        global_batch=global_batch,
        blocks=blocks,
        gpu=gpu,
        memory=memory,
        bandwidth=bandwidth,
        gpu_bandwidth=gpu_bandwidth,
        latency=latency,
        tensor=tensor,
        pipeline=pipeline,
        sharding=cast(Any, sharding),
        microbatch_size=microbatch_size,
        chunks=chunks,
        checkpointing=checkpointing,
        sequence_parallel=sequence_parallel,
        loss_parallel=loss_parallel,
        gpu_table=gpu_table,
        recorded_batch_size=recorded_batch_size,
        recorded_gpu=recorded_gpu,
        steps=steps,
    )
    _present(result, page, as_json)


@click.command("elastic", cls=Command)
@click.argument(
    "traces",
    cls=Argument,
    nargs=-1,
    required=True,
    metavar="TRACE...",
    help="Runs of one job, best at two batch sizes.",
)
@click.option("--global-batch", type=int, required=True, metavar="N", help="Samples in a step, over all ranks.")
@click.option("--memory", metavar="SIZES", help="Of all ranks, or of each: 80GiB,24GiB.")
@click.option("--max-batch-size", metavar="LIST", help="The most samples in a pass, likewise.")
@click.option("--schedule", metavar="FILE", help="A CSV file of time_s, event (join or leave), rank.")
@click.option("--steps-left", type=int, metavar="N", help="Steps until the job is done.")
@click.option("--restart-cost", metavar="TIME", help="What a resize takes, such as 90s.")
@click.option("--bandwidth", metavar="RATE", help="Between nodes, if those that join need more.")
@_recorded_batch_size
@options.attempt
@options.steps
@_plot
@options.as_json
def elastic(
    traces: tuple[str, ...],
    global_batch: int,
    memory: str | None,
    max_batch_size: str | None,
    schedule: str | None,
    steps_left: int | None,
    restart_cost: str | None,
    bandwidth: str | None,
    recorded_batch_size: str | None,
    attempt: int | None,
    steps: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Share a batch among unequal devices, and plan for those that come and go."""
    page = _checked_page(plot, *traces, schedule)
    result = plan_batches(
        inputs.open_traces(traces, attempt),
        global_batch=global_batch,
        memory=memory,
        max_batch_size=max_batch_size,
        schedule=schedule,
        steps_left=steps_left,
        restart_cost=restart_cost,
        bandwidth=bandwidth,
        recorded_batch_size=recorded_batch_size,
        steps=steps,
    )
    _present(result, page, as_json)


@click.command("place", cls=Command)
@click.argument(
    "source", cls=Argument, metavar="TRACE", help="A trace recorded with --graph, or a benchmark's graph in JSON."
)
@click.option("--devices", metavar="LIST", help="A count, names such as 2xH100,cpu, or a CSV file.")
@click.option("--speed", metavar="LIST", help="Of all devices, or of each; the recorded one is 1.")
@click.option("--memory", metavar="SIZES", help="Of all devices, or of each: 80GiB,24GiB.")
@click.option("--bandwidth", metavar="RATES", help="Of their links, likewise: 25GB/s.")
@click.option("--latency", metavar="TIMES", help="Of their links, likewise: 20us.")
@click.option(
    "--objective",
    default="throughput",
    show_default=True,
    metavar="NAME",
    help="A pipeline's throughput, or the latency of one step.",
)
@click.option("--microbatches", type=int, metavar="N", help="In a pipeline's step. Default: 8, or the devices.")
@click.option("--method", default="search", show_default=True, metavar="NAME", help="search or learned.")
@click.option("--seed", type=int, default=0, show_default=True, metavar="N", help="For either method.")
@click.option("--time-budget", metavar="TIME", help="For the learned method. Default: 10s.")
@_gpu_table
@options.attempt
@options.steps
@_plot
@options.as_json
def place(
    source: str,
    devices: str | None,
    speed: str | None,
    memory: str | None,
    bandwidth: str | None,
    latency: str | None,
    objective: str,
    microbatches: int | None,
    method: str,
    seed: int,
    time_budget: str | None,
    gpu_table: str | None,
    attempt: int | None,
    steps: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Split a model over devices, for a pipeline or for one process."""
    page = _checked_page(plot, source, devices, gpu_table)
    result = plan_placement(
        source if attempt is None else open_trace(source, attempt=attempt),
        devices=devices,
        speed=speed,
        memory=memory,
        bandwidth=bandwidth,
        latency=latency,
        objective=cast(Any, objective),
        microbatches=microbatches,
        method=cast(Any, method),
        seed=seed,
        time_budget=time_budget,
        gpu_table=gpu_table,
        steps=steps,
    )
    _present(result, page, as_json)


@click.command("colocate", cls=Command)
@click.argument(
    "sources",
    cls=Argument,
    nargs=-1,
    required=True,
    metavar="SOURCE...",
    help="CSV files of job, partner, speed; and [NAME=]TRACE of jobs alone.",
)
@click.option(
    "--shared", multiple=True, metavar="JOB:PARTNER=TRACE", help="A job's trace beside a partner. May be repeated."
)
@click.option("--jobs", metavar="FILE", help="A CSV file of the jobs to assign. Default: all.")
@click.option("--nodes", type=int, metavar="N", help="Machines at hand. Default: 1.")
@click.option("--gpus-per-node", type=int, metavar="N", help="With this, the jobs are assigned.")
@click.option("--memory", metavar="SIZE", help="Of a GPU. Default: as recorded.")
@click.option("--bandwidth", metavar="RATE", help="Between nodes. Default: 100Gbit.")
@click.option("--max-slowdown", type=float, metavar="FACTOR", help="How many times as long a step may take.")
@options.steps
@_plot
@options.as_json
def colocate(
    sources: tuple[str, ...],
    shared: tuple[str, ...],
    jobs: str | None,
    nodes: int | None,
    gpus_per_node: int | None,
    memory: str | None,
    bandwidth: str | None,
    max_slowdown: float | None,
    steps: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Say how jobs slow each other on one GPU, and which should share."""
    named_traces = [text.partition("=")[2] for text in [*sources, *shared]]
    page = _checked_page(plot, *sources, *named_traces, jobs)
    result = plan_colocation(
        [_parse_source(text) for text in sources],
        shared=_parse_shared_runs(shared),
        jobs=jobs,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        memory=memory,
        bandwidth=bandwidth,
        max_slowdown=max_slowdown,
        steps=steps,
    )
    _present(result, page, as_json)


def _parse_source(text: str) -> str | dict[str, str]:
    """A path as it is, or `NAME=TRACE` as a dictionary."""
    name, has_sign, trace = text.partition("=")
    return {name: trace} if has_sign and not os.path.exists(text) else text


def _parse_shared_runs(texts: tuple[str, ...]) -> dict[tuple[str, str], str]:
    traces = {}
    for text in texts:
        names, _, trace = text.partition("=")
        job, _, partner = names.partition(":")
        if not (job and partner and trace):
            raise _native.Error(f"{text!r} is no shared run; write it like bert:resnet=runs/bert-beside-resnet")
        traces[job, partner] = trace
    return traces


def _checked_page(plot: str | None, *read: str | None) -> str | None:
    """The file for the plot, unless writing it would lose one of those that are read."""
    # This also refuses other URLs among the inputs, which may hold a `=` and so look like a job's name and its trace.
    paths = [local_path(path) for path in read if path and bucket_address(path) is None]
    return None if plot is None else outputs.checked_page_file(plot, outputs.Inputs(paths))


def _present(result: Result, page: str | None, as_json: bool) -> None:
    with drawing(page, result.plot):
        show(result, as_json)
