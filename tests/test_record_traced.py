"""Whatever traces, scripts, transforms or copies a model gets the same result with and without recording."""

import contextlib
import copy
import io
import pickle
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from forked import column, rows, run
from torch import nn

import marey


def activation(x):
    with marey.span("inner"):
        return torch.relu(x)


def scaled(x):
    for factor in 2, 3:
        yield x * factor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    @marey.span("outer")
    def forward(self, x):
        return activation(self.linear(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(4, 2)

    def forward(self, x):
        return torch.tanh(self.head(self.block(x)))


class Busy(nn.Module):
    """Does inside its pass all that marey hooks."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        self.net.eval()
        with torch.profiler.record_function("annotated"):
            y = self.net(sum(scaled(x)))
        self.net.train()
        dist.all_reduce(y)
        marey.step()
        return y


class Stepping(Net):
    def forward(self, x):
        marey.step()
        return self.block(x)


def exported(strict):
    def export(net, x):
        program = torch.export.export(Busy(net), (x,), strict=strict, dynamic_shapes=({0: torch.export.Dim.AUTO},))
        return program.graph_module.code, str(program.range_constraints), program.module()(x).tolist()

    return export


def made_by_fx(mode):
    def make(net, x):
        from torch.fx.experimental.proxy_tensor import make_fx

        def forward(parameters, x):
            with torch.no_grad():
                return torch.func.functional_call(Busy(net), parameters, x)

        return make_fx(forward, tracing_mode=mode)(dict(Busy(net).named_parameters()), x).code

    return make


def optimizer_made_by_fx(net, x):
    from torch.fx.experimental.proxy_tensor import make_fx

    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    return make_fx(lambda x: (net(x).sum().backward(), optimizer.step()))(x).code


def onnx_graph(dynamo):
    def export(net, x):
        import onnx

        if dynamo:
            return onnx.printer.to_text(torch.onnx.export(net, (x,), dynamo=True, verbose=False).model_proto.graph)
        torch.onnx.export(net, (x,), file := io.BytesIO(), dynamo=False)
        return file.getvalue()

    return export


def transformed(net, x):
    def loss(parameters, x):
        return torch.func.functional_call(net, parameters, x).sum()

    gradients = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(dict(net.named_parameters()), x)
    return [gradient.tolist() for gradient in gradients.values()], torch.func.jacrev(net)(x).tolist()


def compiled(net, x):
    graphs = []
    backend = lambda graph, inputs: graphs.append(graph.code) or graph  # noqa: E731
    return torch.compile(Busy(net), backend=backend, fullgraph=True)(x).tolist(), graphs


def copied(net, x):
    return pickle.dumps(list(vars(copy.deepcopy(net)))), pickle.loads(pickle.dumps(net))(x).tolist()


TRACERS = {
    "strict export": exported(strict=True),
    "export": exported(strict=False),
    "Dynamo's export": lambda net, x: torch._dynamo.export(Busy(net))(x).graph_module.code,
    "make_fx": made_by_fx("real"),
    "symbolic make_fx": made_by_fx("symbolic"),
    "make_fx of an optimizer": optimizer_made_by_fx,
    "symbolic_trace": lambda net, x: [torch.fx.symbolic_trace(model).code for model in (net, Stepping())],
    # Newer versions have these two only under their private names.
    "jit.trace": lambda net, x: torch.jit._trace.trace(Stepping(), x, check_trace=False).code,
    "jit.script": lambda net, x: [torch.jit._script.script(model)(x).tolist() for model in (net, Stepping())],
    "ONNX by TorchScript": onnx_graph(dynamo=False),
    "ONNX by export": onnx_graph(dynamo=True),
    "torch.func": transformed,
    "copies": copied,
    "compile": compiled,
}
TARGETS = [f"{__name__}:Net.forward", f"{__name__}:activation", f"{__name__}:scaled", "annotated", "inner"]
LEVELS = {
    "light": {"detail": "light", "full_every": 0},
    "full": {},
    "graph": {"graph": True, "span": {"annotation": TARGETS}},
}


def trace_in_every_way(folder, options):
    """Each tracer has a recording of its own, since one may make marey put away hooks that the next would have seen."""
    results = {}
    for name, trace in TRACERS.items():
        torch._dynamo.reset()
        torch.manual_seed(0)
        net, x = Net(), torch.randn(3, 4)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        recording = marey.record(folder / name, **options) if folder else contextlib.nullcontext()
        with recording, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            result = trace(net, x)
            for _ in range(2):
                net(x).sum().backward()
                optimizer.step()
        # Objects that a graph refers to are named by their addresses.
        results[name] = re.sub(r"0x[0-9a-f]+", "", str((result, [str(warning.message) for warning in warned])))
    return results


@pytest.fixture(scope="module")
def unrecorded():
    return run(trace_in_every_way, None, {}, ranks=1)[0].value


@pytest.mark.parametrize("level", LEVELS)
def test_no_tracer_sees_the_recording_and_the_recording_goes_on(tmp_path, unrecorded, level):
    [outcome] = run(trace_in_every_way, tmp_path, LEVELS[level], ranks=1)
    for name in TRACERS:
        assert outcome.value[name] == unrecorded[name], name
    for name in TRACERS:
        # The exported program is run once for real, but `marey.step` is not in it.
        assert column("step", rows(tmp_path / name, "steps")) == [0, 1], name
        if level != "light" and name not in ("compile", "Dynamo's export"):
            assert set(column("module", rows(tmp_path / name, "spans", name="aten::tanh", step=1))) == {"Net"}, name
            assert len(list((tmp_path / name).glob("graphs/*.json"))) == (level == "graph"), name
