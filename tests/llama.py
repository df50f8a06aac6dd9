"""Writes the trace and the graph of a small Llama on one A100, as `marey record --graph` would. Nothing here ran.

Each kernel takes the time that its size and a share of the GPU's ratings give.
"""

import collections
import dataclasses
import json
import math

import pyarrow
import pyarrow.parquet

PEAK_FLOPS_PER_NS, BYTES_PER_NS, MEMORY_BYTES = 312e3, 0.81 * 2039, 80 * 2**30
# The host's time for an operator, and the shortest kernel.
LAUNCH_NS, LEAST_NS = 12_000, 3_000
BACKWARD_NODE = "autograd::engine::evaluate_function: Backward0"


@dataclasses.dataclass
class Llama:
    width: int = 4096
    heads: int = 32
    inner: int = 11008
    length: int = 2048
    vocabulary: int = 32_000
    key_heads: int | None = None
    blocks: int = 2
    batch: int = 1
    # The shares of the peak that linear layers and causal attention reach.
    product_share: float = 0.76
    attention_share: float = 0.55
    # An RMS norm in plain PyTorch goes over its input several times, and keeps copies in single precision.
    has_fused_norm: bool = True

    def parameters(self, blocks):
        key_width = self.width * (self.key_heads or self.heads) // self.heads
        block = self.width * (2 * self.width + 2 * key_width + 3 * self.inner + 2)
        return blocks * block + self.width * (2 * self.vocabulary + 1)

    def write(self, folder):
        model = _Model(self)
        process = {"format_version": 1, "rank": 0, "world_size": 1, "closed": True, "batch_size": self.batch}
        process["devices"] = [{"index": 0, "name": "NVIDIA A100-SXM4-80GB", "memory_bytes": MEMORY_BYTES}]
        for kind, content in ("processes", process), ("graphs", model.graph):
            (folder / kind).mkdir(parents=True)
            (folder / kind / "one.json").write_text(json.dumps(content))
        for table, rows in _Timeline(model.kernels, self.parameters(self.blocks)).rows.items():
            names = dict.fromkeys(name for row in rows for name in row)
            (folder / table).mkdir()
            columns = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
            pyarrow.parquet.write_table(columns, folder / table / "one-0.parquet")
        (folder / "collectives").mkdir()
        no_rows = pyarrow.table({"start_ns": pyarrow.array([], "int64"), "op": pyarrow.array([], "string")})
        pyarrow.parquet.write_table(no_rows, folder / "collectives/one-0.parquet")
        return folder


Kernel = collections.namedtuple("Kernel", "module operator shapes forward_ns backward_ns")


class _Model:
    def __init__(self, llama):
        self.llama, self.tokens, self.kernels = llama, llama.batch * llama.length, []
        self.graph = {"root": "Llama", "modules": [], "operators": [], "tensors": [], "parameters": []}
        root = self.enter("")
        table = self.parameter("embedding", llama.vocabulary * llama.width)
        stream = self.add("embedding", "embedding", [], llama.width, parameters=[table], moved=llama.width)
        self.kernels[-1] = self.kernels[-1]._replace(backward_ns=2 * llama.vocabulary * llama.width / BYTES_PER_NS)
        for index in range(llama.blocks):
            call = self.enter(f"layers.{index}")
            stream = self.block(call["path"], stream)
            call["end"] = len(self.graph["operators"])
        self.linear("head", self.norm("norm", stream), llama.width, llama.vocabulary, is_kept=True)
        root["end"] = len(self.graph["operators"])
        loss_ns = self.tokens * llama.vocabulary * 14 / BYTES_PER_NS
        self.kernels.append(Kernel(None, "cross_entropy_loss", [], loss_ns, loss_ns))

    def block(self, path, stream):
        llama, width = self.llama, self.llama.width
        key_width = width * (llama.key_heads or llama.heads) // llama.heads
        normed = self.norm(f"{path}.attention_norm", stream)
        queries, keys = (
            self.linear(f"{path}.{name}", normed, width, size) for name, size in (("q", width), ("k", key_width))
        )
        values = self.linear(f"{path}.v", normed, width, key_width, is_kept=True)
        queries = self.add(path, "mul", [queries], width, moved=6 * width)
        keys = self.add(path, "mul", [keys], key_width, moved=6 * key_width)

        shape = [llama.batch, llama.heads, llama.length, width // llama.heads]
        mixed = self.add(
            path, "_scaled_dot_product_flash_attention", [queries, keys, values], width, shapes=[shape] * 3
        )
        attention_ns = 2 * self.tokens * llama.length * width / (llama.attention_share * PEAK_FLOPS_PER_NS)
        self.kernels[-1] = self.kernels[-1]._replace(forward_ns=attention_ns, backward_ns=2.5 * attention_ns)
        stream = self.add(path, "add", [stream, self.linear(f"{path}.o", mixed, width, width)], width, moved=3 * width)

        normed = self.norm(f"{path}.mlp_norm", stream)
        gate, up = (self.linear(f"{path}.{name}", normed, width, llama.inner, is_kept=True) for name in ("gate", "up"))
        gate = self.add(path, "silu", [gate], llama.inner, moved=2 * llama.inner)
        hidden = self.add(path, "mul", [gate, up], llama.inner, moved=3 * llama.inner)
        down = self.linear(f"{path}.down", hidden, llama.inner, width)
        return self.add(path, "add", [stream, down], width, moved=3 * width)

    def norm(self, path, tensor):
        width = self.llama.width
        if not self.llama.has_fused_norm:
            for operator, is_kept in ("_to_copy", True), ("pow", False), ("mul", True):
                tensor = self.add(path, operator, [tensor], 2 * width, moved=5 * width, is_kept=is_kept)
        return self.add(
            path, "_fused_rms_norm", [tensor], width, parameters=[self.parameter(path, width)], moved=2 * width
        )

    def linear(self, path, tensor, inner, columns, is_kept=False):
        weight, shapes = self.parameter(path, inner * columns), [[self.tokens, inner], [inner, columns]]
        result = self.add(path, "mm", [tensor], columns, parameters=[weight], shapes=shapes, is_kept=is_kept)
        forward_ns = 2 * self.tokens * inner * columns / (self.llama.product_share * PEAK_FLOPS_PER_NS)
        self.kernels[-1] = self.kernels[-1]._replace(forward_ns=forward_ns, backward_ns=2 * forward_ns)
        return result

    def enter(self, path):
        self.graph["modules"].append({"path": path, "first": len(self.graph["operators"])})
        return self.graph["modules"][-1]

    def parameter(self, path, elements):
        """In bfloat16, with Adam's two moments and a master copy in single precision."""
        sizes = {"elements": elements, "bytes": 2 * elements, "optimizer_bytes": 12 * elements}
        self.graph["parameters"].append({"names": [f"{path}.weight"], "is_trained": True, **sizes})
        return len(self.graph["parameters"]) - 1

    def add(self, path, operator, inputs, columns, *, parameters=(), shapes=(), moved=0, is_kept=True):
        """An operator that makes `columns` elements for each token, and reads and writes `moved`."""
        graph, position = self.graph, len(self.graph["operators"])
        if not any(call["path"] == path for call in graph["modules"]):
            self.enter(path)["end"] = position + 1
        entry = {"name": f"aten.{operator}.default", "tensors": inputs, "parameters": parameters, "shapes": shapes}
        graph["operators"].append(entry | {"other_inputs": int(not inputs)})
        tensor = {"producer": position, "bytes": 2 * self.tokens * columns, "needs_gradient": True, "is_kept": is_kept}
        graph["tensors"].append(tensor)
        forward_ns = 2 * self.tokens * moved / BYTES_PER_NS
        self.kernels.append(Kernel(f"Llama.{path}", operator, shapes, forward_ns, 1.5 * forward_ns))
        return len(graph["tensors"]) - 1


class _Timeline:
    def __init__(self, kernels, parameters):
        self.rows, self.host, self.device = collections.defaultdict(list), 1_700_000_000 * 10**9, 0
        for self.step in range(5):
            began = self.host
            for kernel in kernels:
                self.launch(kernel.operator, kernel.forward_ns, kernel.module, kernel.shapes)
            for kernel in reversed(kernels):
                entered = self.host
                self.host += 100
                operator = kernel.operator + "_backward" if "attention" in kernel.operator else kernel.operator
                self.launch(operator, kernel.backward_ns, kernel.module, kernel.shapes)
                self.span("operator", BACKWARD_NODE, entered, module=kernel.module)
            entered = self.host
            self.launch("_fused_adamw_", 30 * parameters / BYTES_PER_NS, None, [])
            self.span("annotation", "Optimizer.step#AdamW.step", entered)
            entered, self.host = self.host, max(self.host, self.device) + 1000
            self.span("api", "cudaDeviceSynchronize", entered, correlation=len(self.rows["spans"]) + 1)
            self.add("steps", began, self.host, detail="full", thread=1)

    def launch(self, operator, length_ns, module, shapes):
        entered, correlation = self.host + 100, len(self.rows["spans"]) + 1
        self.host += LAUNCH_NS // 2
        self.span("api", "cudaLaunchKernel", entered + 100, correlation=correlation)
        start = max(self.host, self.device)
        self.device, self.host = start + max(math.ceil(length_ns), LEAST_NS), self.host + LAUNCH_NS // 2
        args = json.dumps({"Input type": ["c10::BFloat16"], "Concrete Inputs": ["", "", "", "0.", "True"]})
        self.span("operator", f"aten::{operator}", entered, module=module, shapes=json.dumps(shapes), args=args)
        where = {
            "device": 0,
            "stream": 7,
            "correlation": correlation,
            "module": module,
            "operator": f"aten::{operator}",
        }
        self.add("kernels", start, self.device, name=f"{operator}_kernel", kind="kernel", **where)

    def span(self, kind, name, start, **columns):
        self.add("spans", start, self.host, kind=kind, name=name, thread=1, **columns)

    def add(self, table, start, end, **columns):
        self.rows[table].append({"step": self.step, "start_ns": start, "duration_ns": end - start, **columns})
