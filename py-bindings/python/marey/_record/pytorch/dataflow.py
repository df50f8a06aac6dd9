"""Which operator reads what, in one forward pass of one model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

# An entry of the graph, as it is saved in JSON.
Entry = dict[str, Any]

_MOST_OPERATORS = 200_000


class Dataflow:
    """Tensors are known by their storage, so that a view is no new tensor. None of them is kept alive."""

    def __init__(self, model: torch.nn.Module, root: str) -> None:
        self._root = root
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._parameters = _describe_parameters(model)
        self._parameter_indices = {storage: index for index, storage in enumerate(self._parameters)}
        self._module_calls: list[Entry] = []
        # None for a module that is no part of the model.
        self._open_calls: list[Entry | None] = []
        self._operators: list[Entry] = []
        self._tensors: list[Entry] = []
        # The index of the tensor that each storage holds now.
        self._tensor_indices: dict[StorageWeakRef, int] = {}

        parameters = self._parameters.values()
        self.parameter_bytes = sum(parameter["bytes"] for parameter in parameters)
        self.trains = torch.is_grad_enabled() and any(parameter["is_trained"] for parameter in parameters)

    def enter(self, module: torch.nn.Module) -> None:
        path = self._paths.get(id(module))
        if path is None:
            self._open_calls.append(None)
            return
        call = {"path": path, "first": len(self._operators), "end": len(self._operators)}
        self._open_calls.append(call)
        self._module_calls.append(call)

    def leave(self) -> None:
        call = self._open_calls.pop()
        if call is not None:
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
            if storage in self._tensor_indices:
                index = self._tensor_indices[storage]
                tensors.append(index)
                if tensor.requires_grad:
                    self._tensors[index]["needs_gradient"] = True
            if storage in self._parameter_indices:
                parameters.append(self._parameter_indices[storage])

        writes_in_place = getattr(getattr(operator, "_schema", None), "is_mutable", False)
        for tensor in _tensors_in(outputs):
            storage = _storage(tensor)
            is_view = storage in read and not writes_in_place
            if storage not in self._parameters and not is_view:
                self._tensor_indices[storage] = len(self._tensors)
                self._tensors.append({"producer": len(self._operators), "bytes": _size(tensor)})

        other_inputs = len(read) - len(tensors) - len(parameters)
        self._operators.append(
            {"name": str(operator), "tensors": tensors, "parameters": parameters, "other_inputs": other_inputs}
        )

    def describe(self, optimizers: Iterable[torch.optim.Optimizer]) -> Entry:
        for optimizer in optimizers:
            for tensor, state in optimizer.state.items():
                if isinstance(tensor, torch.Tensor) and (parameter := self._parameters.get(_storage(tensor))):
                    parameter["optimizer_bytes"] += sum(held.nbytes for held in _tensors_in(state))
        return {
            "root": self._root,
            "modules": self._module_calls,
            "operators": self._operators,
            "tensors": self._tensors,
            "parameters": list(self._parameters.values()),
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


def _describe_parameters(model: torch.nn.Module) -> dict[StorageWeakRef, Entry]:
    """Buffers count too. Tied parameters are one entry with several names."""
    parameters: dict[StorageWeakRef, Entry] = {}
    for name, tensor in *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError(f"{name} is a {type(tensor).__name__}")
        entry = {"names": [], "bytes": _size(tensor), "is_trained": tensor.requires_grad, "optimizer_bytes": 0}
        parameters.setdefault(_storage(tensor), entry)["names"].append(name)
    return parameters


def _tensors_in(tree: object) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _size(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().nbytes())
