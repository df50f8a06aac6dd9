"""Which operator reads what, in one forward pass of one model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

# An entry of the graph, as it is saved in JSON.
Entry = dict[str, Any]

_MOST_OPERATORS = 200_000


class Dataflow:
    """Tensors are known by their storage, so that a view is no new tensor. None of them is kept alive."""

    def __init__(self, model: torch.nn.Module, root: str) -> None:
        self._root = root
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._parameters = _Parameters(model)
        self._module_calls: list[Entry] = []
        # None for a module that is no part of the model.
        self._open_calls: list[Entry | None] = []
        self._open_modules: list[torch.nn.Module] = []
        self._operators: list[Entry] = []
        self._tensors: list[Entry] = []
        # The index of the tensor that each storage holds now.
        self._tensor_indices: dict[StorageWeakRef, int] = {}

        parameters = self._parameters.entries
        self.parameter_bytes = sum(parameter["bytes"] for parameter in parameters)
        self.trains = torch.is_grad_enabled() and any(parameter["is_trained"] for parameter in parameters)

    def enter(self, module: torch.nn.Module) -> None:
        path = self._paths.get(id(module))
        if path is None:
            self._open_calls.append(None)
            return
        self._open_modules.append(module)
        call = {"path": path, "first": len(self._operators), "end": len(self._operators)}
        self._open_calls.append(call)
        self._module_calls.append(call)

    def leave(self) -> None:
        call = self._open_calls.pop()
        if call is not None:
            self._open_modules.pop()
            call["end"] = len(self._operators)
        if not self._open_calls:
            for storage, index in self._tensor_indices.items():
                self._tensors[index]["is_kept"] = not storage.expired()
            self._tensor_indices.clear()

    def add_operator(self, operator: Any, inputs: object, outputs: object) -> None:
        if len(self._operators) >= _MOST_OPERATORS:
            raise OverflowError(f"a pass has more than {_MOST_OPERATORS:,} operators")
        read = {_storage(tensor): tensor for tensor in _tensors_in(inputs)}
        tensors = []
        parameters = []
        for storage, tensor in read.items():
            if isinstance(tensor, torch.nn.Parameter) and storage not in self._parameters.indices:
                module = self._open_modules[-1]
                self._parameters.find_gathered(module, self._paths[id(module)])
            if storage in self._parameters.indices:
                parameters.append(self._parameters.indices[storage])
                # FSDP's copy into it was taken for the making of a tensor.
                self._tensor_indices.pop(storage, None)
            elif storage in self._tensor_indices:
                index = self._tensor_indices[storage]
                tensors.append(index)
                if tensor.requires_grad:
                    self._tensors[index]["needs_gradient"] = True

        writes_in_place = getattr(getattr(operator, "_schema", None), "is_mutable", False)
        for tensor in _tensors_in(outputs):
            storage = _storage(tensor)
            is_view = storage in read and not writes_in_place
            if storage not in self._parameters.indices and not is_view:
                self._tensor_indices[storage] = len(self._tensors)
                self._tensors.append({"producer": len(self._operators), "bytes": _size(tensor)})

        self._operators.append(
            {
                "name": str(operator),
                "tensors": tensors,
                "parameters": parameters,
                "other_inputs": len(read) - len(tensors) - len(parameters),
                "shapes": [list(_local(tensor).shape) for tensor in _tensors_in(inputs)],
            }
        )

    def describe(self, optimizers: Iterable[torch.optim.Optimizer]) -> Entry:
        for optimizer in optimizers:
            for tensor, state in optimizer.state.items():
                if isinstance(tensor, torch.Tensor):
                    self._parameters.add_state(tensor, state)
        return {
            "root": self._root,
            "modules": self._module_calls,
            "operators": self._operators,
            "tensors": self._tensors,
            "parameters": self._parameters.entries,
        }


class OperatorWatch(TorchDispatchMode):
    """Shows each operator to a listener, and changes nothing."""

    supports_higher_order_operators = True

    def __init__(self, listener: Callable[[Any, object, object], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._listener(func, (args, kwargs), result)
        return result

    def stop(self) -> bool:
        """False while the watch is under another mode, or belongs to another thread."""
        is_innermost = _get_current_dispatch_mode() is self
        if is_innermost:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        return is_innermost


class _Parameters:
    """Parameters and buffers, with the sizes that operators read. Tied ones are one entry with several names."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.entries: list[Entry] = []
        self.indices: dict[StorageWeakRef, int] = {}
        self._indices_by_name: dict[str, int] = {}
        # FSDP may give a shard new storage in its first pass, but the optimizer's parameter stays the same object.
        self._indices_by_id: dict[int, int] = {}
        named = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
        for name, tensor in named:
            if type(tensor).__name__ not in ("Tensor", "Parameter", "DTensor"):
                raise TypeError(f"{name} is a {type(tensor).__name__}")
            index = self.indices.setdefault(_storage(tensor), len(self.entries))
            if index == len(self.entries):
                self.entries.append(
                    {"names": [], **_sizes(tensor), "is_trained": tensor.requires_grad, "optimizer_bytes": 0}
                )
            self.entries[index]["names"].append(name)
            self._indices_by_name[name] = self._indices_by_id[id(tensor)] = index

    def find_gathered(self, module: torch.nn.Module, path: str) -> None:
        """While a module runs, FSDP puts whole parameters in the place of its shards."""
        for name, tensor in module.named_parameters(prefix=path):
            index = self._indices_by_name.get(name)
            if index is not None and id(tensor) not in self._indices_by_id:
                self.indices[_storage(tensor)] = index
                self.entries[index] |= _sizes(tensor)

    def add_state(self, parameter: torch.Tensor, state: object) -> None:
        """Counts an optimizer's state as if the parameter were not sharded."""
        index = self._indices_by_id.get(id(parameter), self.indices.get(_storage(parameter)))
        if index is None:
            return
        entry = self.entries[index]
        state_bytes = sum(_local(held).nbytes for held in _tensors_in(state))
        state_bytes = state_bytes * entry["elements"] // max(_sizes(parameter)["elements"], 1)
        # Under FSDP's mixed precision, the shard is a master copy of what the operators read.
        master_bytes = entry["elements"] * parameter.element_size()
        entry["optimizer_bytes"] += state_bytes + (master_bytes if master_bytes > entry["bytes"] else 0)


def _sizes(tensor: torch.Tensor) -> Entry:
    return {"bytes": _size(tensor), "elements": _size(tensor) // tensor.element_size()}


def _tensors_in(tree: object) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a DTensor, or of a collective's pending result."""
    while is_traceable_wrapper_subclass(tensor):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(_local(tensor).untyped_storage())


def _size(tensor: torch.Tensor) -> int:
    return int(_local(tensor).untyped_storage().nbytes())
