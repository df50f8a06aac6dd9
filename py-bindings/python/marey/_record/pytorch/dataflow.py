"""Which operator reads what, in one forward pass of one model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

_MOST_OPERATORS = 200_000


class Watch(TorchDispatchMode):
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
        """False while it is under another mode, or belongs to another thread."""
        is_innermost = _get_current_dispatch_mode() is self
        if is_innermost:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        return is_innermost


class Dataflow:
    """Tensors are known by their storage, so that a view is no new one. None of them is kept alive."""

    def __init__(self, model: torch.nn.Module, root: str) -> None:
        self.root = root
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._modules: list[dict[str, Any]] = []
        self._open: list[dict[str, Any] | None] = []
        self._operators: list[dict[str, Any]] = []
        self._tensors: list[dict[str, Any]] = []
        self._latest: dict[StorageWeakRef, int] = {}
        self._parameters: dict[StorageWeakRef, dict[str, Any]] = {}
        named = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
        for name, tensor in named:
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                raise TypeError(f"{name} is a {type(tensor).__name__}")
            described = {"names": [], "bytes": _size(tensor), "is_trained": tensor.requires_grad, "optimizer_bytes": 0}
            self._parameters.setdefault(_storage(tensor), described)["names"].append(name)
        self._numbers = {storage: number for number, storage in enumerate(self._parameters)}
        self.size = sum(parameter["bytes"] for parameter in self._parameters.values())
        self.trains = torch.is_grad_enabled() and any(it["is_trained"] for it in self._parameters.values())

    def enter(self, module: torch.nn.Module) -> None:
        path = self._paths.get(id(module))
        call = None if path is None else {"path": path, "first": len(self._operators), "end": len(self._operators)}
        self._open.append(call)
        self._modules += [call] if call else []

    def leave(self) -> None:
        if call := self._open.pop():
            call["end"] = len(self._operators)
        if not self._open:
            for storage, index in self._latest.items():
                self._tensors[index]["is_kept"] = not storage.expired()
            self._latest.clear()

    def note(self, func: Any, inputs: object, outputs: object) -> None:
        if len(self._operators) >= _MOST_OPERATORS:
            raise OverflowError(f"a pass has more than {_MOST_OPERATORS:,} operators")
        read = {_storage(tensor): tensor for tensor in _tensors_in(inputs)}
        tensors = [self._latest[storage] for storage in read if storage in self._latest]
        for storage, tensor in read.items():
            if tensor.requires_grad and storage in self._latest:
                self._tensors[self._latest[storage]]["needs_gradient"] = True
        writes = getattr(getattr(func, "_schema", None), "is_mutable", False)
        for tensor in _tensors_in(outputs):
            if (storage := _storage(tensor)) not in self._parameters and (writes or storage not in read):
                self._latest[storage] = len(self._tensors)
                self._tensors.append({"producer": len(self._operators), "bytes": _size(tensor)})
        parameters = [self._numbers[storage] for storage in read if storage in self._numbers]
        sources = {"tensors": tensors, "parameters": parameters, "other_inputs": len(read) - len(tensors + parameters)}
        self._operators.append({"name": str(func), **sources})

    def describe(self, optimizers: Iterable[torch.optim.Optimizer]) -> dict[str, Any]:
        for optimizer in optimizers:
            for tensor, state in optimizer.state.items():
                if isinstance(tensor, torch.Tensor) and (parameter := self._parameters.get(_storage(tensor))):
                    parameter["optimizer_bytes"] += sum(held.nbytes for held in _tensors_in(state))
        lists = {"modules": self._modules, "operators": self._operators, "tensors": self._tensors}
        return {"root": self.root, **lists, "parameters": list(self._parameters.values())}


def _tensors_in(tree: object) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _size(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().nbytes())
