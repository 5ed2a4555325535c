"""Offsets to a module's weights that apply only inside a block. They give a domain parameters of its own."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

LOCK_BY_MODULE = WeakKeyDictionary[nn.Module, Any]()  # while a module has offsets applied, other threads must wait


class Offset(nn.ParameterList):
    """`scale` times the matrix product of one or more trainable factors."""

    def __init__(self, factors: list[Tensor], scale: float) -> None:
        super().__init__(factors)
        self.scale = nn.Buffer(factors[0].new_tensor(scale))

    def compute_value(self) -> Tensor:
        return self.scale.clone() * functools.reduce(torch.matmul, self)  # DDP overwrites buffers before backward()


class Offsets(nn.ModuleDict):
    """An Offset for some of a module's parameters. A key is the parameter's name, with slashes for dots."""

    def add_offset(self, name: str, *factors: Tensor, scale: float = 1.0) -> None:
        self[name.replace(".", "/")] = Offset(list(factors), scale)

    def allocate_offsets(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Add the offsets that `state_dict` has under `prefix`, so that it can be loaded."""
        factors_by_name: dict[str, list[Tensor]] = {}
        for key, tensor in state_dict.items():
            if key.startswith(prefix) and not key.endswith(".scale"):
                name, _ = key.removeprefix(prefix).split(".")
                factors_by_name.setdefault(name, []).append(torch.empty_like(tensor))
        for name, factors in factors_by_name.items():
            self.add_offset(name, *factors)

    @contextmanager
    def apply_to(self, module: nn.Module) -> Iterator[None]:
        """Inside the block, each named parameter of `module` is replaced by its sum with the offset."""
        with LOCK_BY_MODULE.setdefault(module, threading.RLock()), ExitStack() as stack:
            for key, offset in self.items():
                assert isinstance(offset, Offset)
                *path, name = key.split("/")
                parameters: dict[str, Any] = module.get_submodule(".".join(path))._parameters
                stack.callback(parameters.__setitem__, name, parameters[name])  # restores the original
                parameters[name] = parameters[name] + offset.compute_value()
            yield
