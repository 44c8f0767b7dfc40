"""Tensor maps, the 128-byte descriptions of a tensor that TMA copies from and to.

A map is passed by value, as a grid constant, in place of the `parent` pointer of numba's array,
which a kernel never uses. So it needs no device memory, and a CUDA graph keeps its own copy.
"""

import contextlib
import ctypes
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ..devices import driver
from ..interpreter.limits import TMA_TILE
from .arguments import Signature

MAP_BYTES = 128
MAP_ALIGNMENT = 64
ALIGNMENT = 16  # of a tensor's address and strides
# The driver's numbers for the element types and the options.
ELEMENT_TYPES = {torch.float16: 6, torch.bfloat16: 9}
NO_INTERLEAVE = 0
SWIZZLE_128B = 3
L2_PROMOTION_128B = 2
FILL_WITH_ZEROS = 0
# Each block fetches its maps as it starts, so that the first copy of each tensor need not wait.
PREFETCH = """{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x;
setp.eq.u32 first, thread, 0; @first prefetch.tensormap [$0]; }"""


def byte_strides(tensor: Tensor) -> list[int]:
    """Return the strides of all but the last axis. Torch's may be anything where the size is 1."""
    pairs = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return [stride * tensor.element_size() if size > 1 else ALIGNMENT for size, stride in pairs]


def check_mappable(kernel: str, name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in ELEMENT_TYPES:
        raise TypeError(f"{kernel} copies `{name}` with TMA, which takes float16 or bfloat16.")
    if not 2 <= tensor.dim() <= 5 or not all(0 < size < 2**31 for size in tensor.shape):
        raise ValueError(
            f"{kernel} copies `{name}` with TMA, which needs 2 to 5 axes, each of a size from 1 "
            f"to 2**31 - 1, but it has shape {tuple(tensor.shape)}."
        )
    offsets = [tensor.data_ptr(), *byte_strides(tensor)]
    if tensor.stride(-1) != 1 or any(offset % ALIGNMENT for offset in offsets):
        raise ValueError(
            f"{kernel} copies `{name}` with TMA, so each of its rows must be contiguous and start "
            f"at a multiple of {ALIGNMENT} bytes. Pad the rows to a multiple of 8 elements, and "
            f"pass {name}.clone(memory_format=torch.contiguous_format)."
        )


class TensorMap:
    """The map of any tensor with this one's dtype, shape and strides."""

    def __init__(self, like: Tensor) -> None:
        self.memory = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
        start = ctypes.addressof(self.memory)
        self.address = ctypes.c_void_p(start + -start % MAP_ALIGNMENT)
        self.data = 0  # the address of the tensor that it describes now
        axes = like.dim()
        longs, words = ctypes.c_uint64 * axes, ctypes.c_uint32 * axes
        self.kind = ELEMENT_TYPES[like.dtype], axes
        # The driver lists the axes from the last to the first.
        self.layout = (
            longs(*reversed(like.shape)),
            longs(*reversed(byte_strides(like))),
            words(TMA_TILE, TMA_TILE, *[1] * (axes - 2)),
            words(*[1] * axes),  # take every element
            *(NO_INTERLEAVE, SWIZZLE_128B, L2_PROMOTION_128B, FILL_WITH_ZEROS),
        )

    def point_at(self, data: int) -> int:
        """Describe the tensor at this address, and return the driver's status."""
        if data == self.data:
            return 0
        encode = driver().cuTensorMapEncodeTiled
        status = encode(self.address, *self.kind, ctypes.c_void_p(data), *self.layout)
        self.data = 0 if status else data
        return status


def parameter_count(part: Any) -> int:
    """Return how many of the compiled kernel's parameters one argument becomes."""
    return 5 + 2 * part[1] if isinstance(part, tuple) else 1


def pass_by_value(function: Any, positions: list[int]) -> None:
    """Turn these pointer parameters of a kernel, in LLVM, into tensor maps."""
    from llvmlite import ir

    class Parameter(ir.Argument):
        def __str__(self) -> str:
            """Llvmlite would write `byval` with a type, which NVIDIA's older LLVM cannot parse."""
            return f"{self.type} byval align {MAP_ALIGNMENT} {self.get_reference()}"

    map_type = ir.ArrayType(ir.IntType(8), MAP_BYTES).as_pointer()
    builder = ir.IRBuilder(function.entry_basic_block)
    builder.position_at_start(function.entry_basic_block)
    parameters = list(function.args)
    for position in positions:
        old = parameters[position]
        parameters[position] = Parameter(function, map_type, "tensor_map")
        # LLVM gets the kernel as text, so the cast replaces the old parameter by taking its name.
        builder.bitcast(parameters[position], old.type)._name = old.name
        address = builder.ptrtoint(parameters[position], ir.IntType(64))
        builder.asm(ir.FunctionType(ir.VoidType(), [address.type]), PREFETCH, "l", [address], True)
    function.args = tuple(parameters)
    function.type = ir.FunctionType(ir.VoidType(), [p.type for p in parameters]).as_pointer()
    # Without this, each thread would get a copy in local memory, where TMA cannot read it.
    module, word = function.module, ir.IntType(32)
    numbers = module.add_metadata([word(position + 1) for position in positions])
    module.add_named_metadata("nvvm.annotations", [function, "grid_constant", numbers])


def needs_direct_launch(kernel: str) -> TypeError:
    return TypeError(
        f"{kernel} uses TMA, and numba's own launcher cannot pass a tensor map. So on a GPU it can "
        "have no tuple argument, grid-wide barrier, `assert`, `raise` or debug=True."
    )


@contextlib.contextmanager
def taking_maps(
    kernel: str, options: dict, signature: Signature, mapped: Collection[int]
) -> Iterator[None]:
    """Make the kernel that numba compiles meanwhile take a map with each of these arguments."""
    if not mapped:
        yield
        return
    if options.get("debug") or frozenset in map(type, signature):
        raise needs_direct_launch(kernel)
    from unittest import mock

    from numba.cuda import dispatcher
    from numba.cuda.cudadrv import nvvm

    positions = [sum(map(parameter_count, signature[:i])) + 1 for i in sorted(mapped)]
    with dispatcher.global_compiler_lock:  # or another thread's kernel would take them too
        mark_as_kernel = nvvm.set_cuda_kernel  # after which the function's type cannot change

        def mark_with_maps(function: Any) -> None:
            pass_by_value(function, positions)
            mark_as_kernel(function)

        with mock.patch.object(nvvm, "set_cuda_kernel", mark_with_maps):
            yield
