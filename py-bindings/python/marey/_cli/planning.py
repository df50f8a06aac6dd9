"""`predict`, `layouts`, `elastic`, `place` and `colocate`."""

from __future__ import annotations

import csv
import json
import os
import sys
from typing import Annotated, Any, cast

import typer

from marey import _native
from marey._analysis.report import checked_page_file
from marey._analysis.results import Result
from marey._analysis.trace import open as open_trace
from marey._cli.options import Attempt, Json, Steps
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


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def _switch(text: str) -> Any:
    return typer.Option(help=text, show_default=False)


Plot = Annotated[str | None, _option("FILE.html", "Also draw the result into this page.")]
GpuTable = Annotated[str | None, _option("FILE", "More GPUs, in the form of `predict --list-gpus`.")]
RecordedBatch = Annotated[str | None, _option("LIST", "The batch size of each trace, if they do not say.")]


def _list_gpus(is_asked: bool) -> None:
    if is_asked:
        writer = csv.DictWriter(sys.stdout, [field.name for field in schemas.GPUS.fields], lineterminator="\n")
        writer.writeheader()
        writer.writerows(json.loads(_native.built_in_gpus()))
        raise typer.Exit


def predict(
    source: Annotated[
        list[str], typer.Argument(metavar="TRACE...", help="Traces of one job, or a CSV file of its step times.")
    ],
    world_size: Annotated[str | None, _option("N", "Ranks. A list, here or below, is a sweep: 8,16,32.")] = None,
    nodes: Annotated[str | None, _option("N", "Machines that those ranks are on.")] = None,
    batch_size: Annotated[str | None, _option("N", "Samples for each rank and step.")] = None,
    microbatches: Annotated[str | None, _option("N", "A pipeline's microbatches in a step.")] = None,
    gpu: Annotated[str | None, _option("NAME", "Another GPU, such as H100.")] = None,
    bandwidth: Annotated[str | None, _option("RATE", "The outermost link, each way, such as 100Gbit.")] = None,
    latency: Annotated[str | None, _option("TIME", "One hop on that link, such as 5us.")] = None,
    bucket_size: Annotated[str | None, _option("SIZE", "DDP's buckets, such as 25MiB.")] = None,
    strategy: Annotated[str | None, _option("NAME", "ring, tree or parameter_server.")] = None,
    configs: Annotated[str | None, _option("FILE", "A CSV file with a configuration in each row.")] = None,
    gpu_table: GpuTable = None,
    list_gpus: Annotated[
        bool, typer.Option("--list-gpus", help="Print the table of GPUs.", callback=_list_gpus, is_eager=True)
    ] = False,
    recorded_batch_size: RecordedBatch = None,
    recorded_gpu: Annotated[str | None, _option("NAME", "The GPU of the traces, if they do not say.")] = None,
    attempt: Attempt = None,
    steps: Steps = None,
    plot: Plot = None,
    as_json: Json = False,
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


def layouts(
    trace: Annotated[str, typer.Argument(metavar="TRACE", help="A trace that was recorded with --graph.")],
    world_size: Annotated[int, _option("N", "The ranks to lay the job out on.")],
    nodes: Annotated[int | None, _option("N", "Machines that they are on. Default: 8 GPUs in each.")] = None,
    global_batch: Annotated[int | None, _option("N", "Samples in a step. Default: as recorded.")] = None,
    blocks: Annotated[int | None, _option("N", "The whole model's blocks, if fewer were recorded.")] = None,
    gpu: Annotated[str | None, _option("NAME", "Another GPU, such as H100.")] = None,
    memory: Annotated[str | None, _option("SIZE", "What tensors may fill of one device.")] = None,
    bandwidth: Annotated[str | None, _option("RATE", "A node's whole link, each way, such as 3200Gbit.")] = None,
    gpu_bandwidth: Annotated[str | None, _option("RATE", "Between the GPUs of a node, each way.")] = None,
    latency: Annotated[str | None, _option("TIME", "One hop on a node's link, such as 5us.")] = None,
    tensor: Annotated[int | None, _option("N", "Only this tensor degree.")] = None,
    pipeline: Annotated[int | None, _option("N", "Only this pipeline degree.")] = None,
    sharding: Annotated[str | None, _option("NAME", "Only none, optimizer or parameters.")] = None,
    microbatch_size: Annotated[int | None, _option("N", "Only this many samples in a pass.")] = None,
    chunks: Annotated[int | None, _option("N", "Only this many stages on a rank. 1 is plain 1F1B.")] = None,
    checkpointing: Annotated[bool | None, _switch("Only with, or without, activation checkpointing.")] = None,
    sequence_parallel: Annotated[bool | None, _switch("Default: on, for a model with attention.")] = None,
    loss_parallel: Annotated[bool | None, _switch("Default: on. Without it, split logits are gathered.")] = None,
    gpu_table: GpuTable = None,
    recorded_batch_size: Annotated[int | None, _option("N", "The trace's batch size, if it does not say.")] = None,
    recorded_gpu: Annotated[str | None, _option("NAME", "The trace's GPU, if it does not say.")] = None,
    attempt: Attempt = None,
    steps: Steps = None,
    plot: Plot = None,
    as_json: Json = False,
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


def elastic(
    traces: Annotated[list[str], typer.Argument(metavar="TRACE...", help="Runs of one job, best at two batch sizes.")],
    global_batch: Annotated[int, _option("N", "Samples in a step, over all ranks.")],
    memory: Annotated[str | None, _option("SIZES", "Of all ranks, or of each: 80GiB,24GiB.")] = None,
    max_batch_size: Annotated[str | None, _option("LIST", "The most samples in a pass, likewise.")] = None,
    schedule: Annotated[str | None, _option("FILE", "A CSV file of time_s, event (join or leave), rank.")] = None,
    steps_left: Annotated[int | None, _option("N", "Steps until the job is done.")] = None,
    restart_cost: Annotated[str | None, _option("TIME", "What a resize takes, such as 90s.")] = None,
    bandwidth: Annotated[str | None, _option("RATE", "Between nodes, if those that join need more.")] = None,
    recorded_batch_size: RecordedBatch = None,
    attempt: Attempt = None,
    steps: Steps = None,
    plot: Plot = None,
    as_json: Json = False,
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


def place(
    source: Annotated[
        str, typer.Argument(metavar="TRACE", help="A trace recorded with --graph, or a benchmark's graph in JSON.")
    ],
    devices: Annotated[str | None, _option("LIST", "A count, names such as 2xH100,cpu, or a CSV file.")] = None,
    speed: Annotated[str | None, _option("LIST", "Of all devices, or of each; the recorded one is 1.")] = None,
    memory: Annotated[str | None, _option("SIZES", "Of all devices, or of each: 80GiB,24GiB.")] = None,
    bandwidth: Annotated[str | None, _option("RATES", "Of their links, likewise: 25GB/s.")] = None,
    latency: Annotated[str | None, _option("TIMES", "Of their links, likewise: 20us.")] = None,
    objective: Annotated[
        str, typer.Option(metavar="NAME", help="A pipeline's throughput, or the latency of one step.")
    ] = "throughput",
    microbatches: Annotated[int | None, _option("N", "In a pipeline's step. Default: 8, or the devices.")] = None,
    method: Annotated[str, typer.Option(metavar="NAME", help="search or learned.")] = "search",
    seed: Annotated[int, typer.Option(metavar="N", help="For either method.")] = 0,
    time_budget: Annotated[str | None, _option("TIME", "For the learned method. Default: 10s.")] = None,
    gpu_table: GpuTable = None,
    attempt: Attempt = None,
    steps: Steps = None,
    plot: Plot = None,
    as_json: Json = False,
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


def colocate(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="CSV files of job, partner, speed; and [NAME=]TRACE of jobs alone."),
    ],
    shared: Annotated[
        list[str] | None, _option("JOB:PARTNER=TRACE", "A job's trace beside a partner. May be repeated.")
    ] = None,
    jobs: Annotated[str | None, _option("FILE", "A CSV file of the jobs to assign. Default: all.")] = None,
    nodes: Annotated[int | None, _option("N", "Machines at hand. Default: 1.")] = None,
    gpus_per_node: Annotated[int | None, _option("N", "With this, the jobs are assigned.")] = None,
    memory: Annotated[str | None, _option("SIZE", "Of a GPU. Default: as recorded.")] = None,
    bandwidth: Annotated[str | None, _option("RATE", "Between nodes. Default: 100Gbit.")] = None,
    max_slowdown: Annotated[float | None, _option("FACTOR", "How many times as long a step may take.")] = None,
    steps: Steps = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Say how jobs slow each other on one GPU, and which should share."""
    named_traces = [text.partition("=")[2] for text in [*sources, *(shared or [])]]
    page = _checked_page(plot, *sources, *named_traces, jobs)
    result = plan_colocation(
        [_parse_source(text) for text in sources],
        shared=_parse_shared_runs(shared or []),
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


def _parse_shared_runs(texts: list[str]) -> dict[tuple[str, str], str]:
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
    return None if plot is None else checked_page_file(plot, outputs.Inputs(paths))


def _present(result: Result, page: str | None, as_json: bool) -> None:
    with drawing(page, result.plot):
        show(result, as_json)
