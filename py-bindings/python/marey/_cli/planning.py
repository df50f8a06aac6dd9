"""`predict` and `elastic`."""

from __future__ import annotations

import csv
import json
import sys
from typing import Annotated, Any

import typer

from marey import _files, _native
from marey._cli.analysis import Attempt, Steps, _show
from marey._cli.recording import Json
from marey._planning import elastic as _elastic
from marey._planning import inputs
from marey._planning import predict as _predict
from marey._results import Result


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


Plot = Annotated[str | None, _option("FILE.html", "Also draw the result into this page.")]
RecordedBatch = Annotated[str | None, _option("LIST", "The batch size of each trace, if they do not say.")]


def add_commands(app: typer.Typer) -> None:
    for command in predict, elastic:
        app.command()(command)


def _list_gpus(is_asked: bool) -> None:
    if is_asked:
        writer = csv.DictWriter(sys.stdout, [field.name for field in _predict.GPU_FIELDS], lineterminator="\n")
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
    gpu_table: Annotated[str | None, _option("FILE", "More GPUs, in the form of --list-gpus.")] = None,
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
    _check_page(plot)
    result = _predict.predict(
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
    _present(result, plot, as_json)


def elastic(
    traces: Annotated[list[str], typer.Argument(metavar="TRACE...", help="Runs of one job, best at two batch sizes.")],
    global_batch: Annotated[int, _option("N", "Samples in a step, over all ranks.")],
    memory: Annotated[str | None, _option("SIZES", "Of all ranks, or of each: 80GiB,24GiB.")] = None,
    max_batch_size: Annotated[str | None, _option("LIST", "The most samples in a pass, likewise.")] = None,
    schedule: Annotated[str | None, _option("FILE", "A CSV file of time_s, event (join or leave), rank.")] = None,
    steps_left: Annotated[int | None, _option("N", "Steps until the job is done.")] = None,
    restart_cost: Annotated[str | None, _option("TIME", "What a resize takes, such as 90s.")] = None,
    recorded_batch_size: RecordedBatch = None,
    attempt: Attempt = None,
    steps: Steps = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Share a batch among unequal devices, and plan for those that come and go."""
    _check_page(plot)
    result = _elastic.elastic(
        inputs.open_traces(traces, attempt),
        global_batch=global_batch,
        memory=memory,
        max_batch_size=max_batch_size,
        schedule=schedule,
        steps_left=steps_left,
        restart_cost=restart_cost,
        recorded_batch_size=recorded_batch_size,
        steps=steps,
    )
    _present(result, plot, as_json)


def _check_page(plot: str | None) -> None:
    if plot is not None and not plot.lower().endswith((".html", ".htm")):
        raise _native.Error(f"{plot!r} must end in .html, since a plot is a page")


def _present(result: Result, plot: str | None, as_json: bool) -> None:
    _show(result, as_json)
    if plot is not None:
        with _files.replacing(plot) as out:
            out.write(result.plot().to_html(config={"displaylogo": False}).encode())
