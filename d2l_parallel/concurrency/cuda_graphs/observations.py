"""What one call of a graphed function did: its operators, and the memory that they used."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, ModuleType
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch

from ..._support.snapshots import Snapshot, is_extension
from ..watchers import Watcher, operands
from . import capture

TORCHS_OPERATORS = {"aten", "prim", "prims", "higher_order", "inductor", "c10d", "_c10d_functional"}
LAUNCHERS = {"numba", "cupy", "ctypes", "pycuda"}  # these use the default stream unless told

OTHER_STREAM = (
    "A graph takes in only the work on torch's current stream. Launch a numba kernel with "
    "@dp.kernel, and give any other library torch.cuda.current_stream().cuda_stream."
)


class Observation(Watcher):
    """One call. Storages are held weakly, so the temporaries drop out."""

    def __init__(self, device: torch.device, capturing: bool = False) -> None:
        super().__init__()
        self.device = device
        self.capturing = capturing
        self.operators: list[tuple[Any, str]] = []  # each with the numbers that it was given
        self.modules: WeakSet[torch.nn.Module] = WeakSet()  # that were called
        self.touched: WeakSet[torch.UntypedStorage] = WeakSet()
        self.written: WeakSet[torch.UntypedStorage] = WeakSet()  # by torch's operators
        self.lent: WeakSet[torch.UntypedStorage] = WeakSet()  # to kernels, which may write to it
        self.needs_host: WeakSet[torch.UntypedStorage] = WeakSet()  # which a replay would skip
        self.foreign = False  # whether a library with kernels of its own took part
        self.waited = False  # whether the host has read a value from the GPU
        self.drew = False  # whether it drew random numbers on the GPU
        self.obstacle: str | None = None  # why no graph could do the same

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler" or func is torch.ops.aten.record_stream.default:
            return func(*args, **kwargs)
        given = operands([*args, *kwargs.values()])
        on_gpu = any(tensor.is_cuda for tensor in given)
        if self.capturing and on_gpu and not torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"it runs {func} on another stream. {OTHER_STREAM}")
        random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        offset = capture.random_offset(self.device) if random and not self.capturing else None

        result = func(*args, **kwargs)

        made = operands([result])
        if offset is not None:
            self.drew |= capture.random_offset(self.device) != offset
        self.note_memory(func, args, kwargs, [*given, *made])
        if not (on_gpu or any(tensor.is_cuda for tensor in made)):
            self.note_host_operator(func, given, random)
        self.foreign |= func.namespace not in TORCHS_OPERATORS
        # What follows a wait may depend on the data. The capture will say what is wrong with that.
        self.waited |= on_gpu and isinstance(result, int | float | complex)
        if not self.waited:
            self.operators.append((func, repr(numbers_in([*args, *kwargs.values()]))))
        return result

    def note_memory(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self.touched.add(tensor.untyped_storage())
            if tensor.is_cuda and tensor.device != self.device:
                self.obstacle = f"it uses {tensor.device} as well. A graph belongs to one GPU."
        formals = func._schema.arguments if hasattr(func, "_schema") else []
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        for formal in formals:
            targets = (tensor.untyped_storage() for tensor in operands([given.get(formal.name)]))
            if formal.is_write:
                self.written.update(targets)
            elif formal.name.startswith("running_") and given.get("training", True):
                self.lent.update(targets)  # batch norm updates these without declaring it

    def note_host_operator(self, func: Any, given: list[torch.Tensor], random: bool) -> None:
        if random:
            self.obstacle = "it draws random numbers on the CPU. Draw them on the GPU."
        if not getattr(func, "is_view", False) and func is not torch.ops.aten.is_pinned.default:
            for tensor in given:
                if tensor.untyped_storage() in self.written or tensor.is_pinned():
                    self.needs_host.add(tensor.untyped_storage())

    def address_taken(self, tensor: torch.Tensor) -> None:
        self.touched.add(tensor.untyped_storage())
        self.lent.add(tensor.untyped_storage())

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Watch this thread. The caller holds `capture_lock`, since the patch is global."""
        thread = threading.get_ident()
        interface = torch.Tensor.__cuda_array_interface__

        def export(tensor: torch.Tensor) -> dict:
            self.foreign |= threading.get_ident() == thread
            return interface.__get__(tensor)

        def called(module: torch.nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                self.modules.add(module)

        offset = capture.random_offset(self.device) if not self.capturing else 0
        with (
            torch.nn.modules.module.register_module_forward_pre_hook(called),
            mock.patch.object(torch.Tensor, "__cuda_array_interface__", property(export)),
            self.watching(),
        ):
            yield
        if self.drew and capture.random_offset(self.device) <= offset:
            self.obstacle = "it resets the random generator. Set the seed outside the function."

    def first_difference(self, earlier: "Observation") -> str | None:
        """Say how this call's operators differ from those of an earlier one."""
        for ours, theirs in zip(self.operators, earlier.operators, strict=False):
            if ours != theirs:
                return f"{ours[0]} with {ours[1]:.60}, in place of {theirs[0]} with {theirs[1]:.60}"
        if len(self.operators) != len(earlier.operators):
            return f"{len(self.operators)} operators, in place of {len(earlier.operators)}"
        return None


def numbers_in(values: Any) -> list:
    nested = (numbers_in(v) if isinstance(v, list | tuple) else v for v in values)
    return [value for value in nested if isinstance(value, int | float | complex | list)]


def package_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    owner = value if isinstance(value, type | BuiltinFunctionType) else type(value)
    return (owner.__module__ or "builtins").partition(".")[0]


def foreign_parts(snapshot: Snapshot) -> list[Any]:
    """Return what a function reaches that can launch kernels behind torch's back."""

    def is_foreign(value: Any) -> bool:
        package = package_of(value)
        if package in LAUNCHERS:
            return True
        if package in ("torch", "numpy") or package in sys.stdlib_module_names:
            return False
        compiled = isinstance(value, ModuleType) and is_extension(value)
        return compiled or isinstance(value, BuiltinFunctionType)

    return list(filter(is_foreign, snapshot.opaque))
