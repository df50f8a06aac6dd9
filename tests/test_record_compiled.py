"""torch.compile does the same work with and without recording."""

import contextlib
import warnings

import pytest
import torch
from forked import Training, column, rows, run

import marey


def whole_model(training, compile):
    training.model = compile(training.model, fullgraph=True)
    return lambda: training.steps(1)


def dynamic_shapes(training, compile):
    training.model, sizes = compile(training.model, fullgraph=True, dynamic=True), iter(range(10, 100))

    def step():
        training.inputs = torch.randn(next(sizes), 4)
        return training.steps(1)

    return step


def optimizer(training, compile):
    training.optimizer = torch.optim.Adam(training.model.parameters())
    training.optimizer.step = compile(training.optimizer.step)
    return lambda: training.steps(1)


def whole_step(training, compile):
    @compile
    def step():
        training.optimizer.zero_grad()
        loss = training.model(training.inputs).square().mean()
        loss.backward()
        training.optimizer.step()
        return loss.detach()

    return lambda: step().item()


def scaled_step(training, compile):
    scaler = torch.amp.GradScaler("cpu")

    @compile
    def finish():
        scaler.step(training.optimizer)
        scaler.update()

    def step():
        scaler.scale(loss := training.model(training.inputs).mean()).backward()
        finish()
        return loss.item()

    return step


def spans(training, compile):
    model = training.model

    @marey.span("outer")
    def forward(inputs):
        with marey.span("inner"):
            return model(inputs)

    training.model = compile(forward, fullgraph=True)
    return lambda: training.steps(1)


def train(build, folder, compiles_first):
    """The losses, the frames and graphs that were compiled, and the warnings."""
    from torch._dynamo.testing import CompileCounterWithBackend

    backend = CompileCounterWithBackend("aot_eager")
    torch._logging.set_logs(recompiles=True)

    def prepare():
        step = build(Training(), lambda function, **options: torch.compile(function, backend=backend, **options))
        return step, [step() for _ in range(3)]

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        prepared = prepare() if compiles_first else None
        with marey.record(folder, detail="light", full_every=2) if folder else contextlib.nullcontext():
            step, losses = prepared or prepare()
            losses += [step() for _ in range(4)]
        losses += [step() for _ in range(2)]
    return losses, backend.frame_count, backend.op_count, [str(warning.message) for warning in warned]


@pytest.mark.parametrize("build", [whole_model, dynamic_shapes, optimizer, whole_step, scaled_step, spans])
def test_compiled_training_is_neither_changed_nor_recompiled_and_has_steps(tmp_path, build):
    plain = run(train, build, None, True)
    assert plain.value[1] > 0
    for compiles_first, steps in (True, 4), (False, 7):
        folder = tmp_path / str(compiles_first)
        recorded = run(train, build, folder, compiles_first)
        assert recorded.value == plain.value
        assert recorded.stderr.count("Recompiling") <= plain.stderr.count("Recompiling"), recorded.stderr
        assert recorded.said == []
        assert column("detail", rows(folder, "steps")) == (["full", "light"] * 4)[:steps]


def break_inside_spans(folder):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def forward(x):
        with marey.span("halves"):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    torch._dynamo.config.error_on_recompile = True
    with marey.record(folder):
        for function in forward, marey.span("one")(lambda x: x + 1), marey.span("two")(lambda x: x * 2):
            torch.compile(function, backend=backend)(torch.ones(2))
    return len(graphs)


def test_a_span_costs_no_graph_and_no_recompilation(tmp_path):
    assert run(break_inside_spans, tmp_path).value == 4
