"""All that we know of numba-cuda: compiling a kernel, and how it expects its arguments."""

import ctypes
import functools
import importlib.util
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..streams import driver
from .limits import MOST_SHARED_BYTES, too_much_shared

# An argument's type: a tensor's (dtype, dimensions, whether it is contiguous), or a scalar's dtype.
Signature = tuple[tuple[torch.dtype, int, bool] | np.dtype, ...]

NO_CONTEXT = (201, 400)  # what the driver says on a thread that has not used CUDA yet
Extra = ctypes.c_void_p * 5


def install_command() -> str:
    return f'pip install "numba-cuda[cu{(torch.version.cuda or "13")[:2]}]"'


def has_compiler() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


@functools.cache
def numba_cuda() -> Any:
    """Return `numba.cuda`, ready to compile."""
    if not has_compiler():
        raise ModuleNotFoundError(
            f"Kernels need numba-cuda to run on a GPU. Run `{install_command()}` and restart "
            "Python. On CPU tensors they work without it."
        )
    mend_numba()
    return importlib.import_module("numba.cuda")


def mend_numba() -> None:
    """Let numba-cuda 0.30 load under NumPy 2.5, by lending it the `row_stack` that is gone."""
    if has_compiler() and not hasattr(np, "row_stack"):
        np.row_stack = np.vstack  # type: ignore[attr-defined]
        try:
            importlib.import_module("numba.cuda.np.arrayobj")
        finally:
            del np.row_stack


def numba_types(signature: Signature) -> tuple:
    numba_cuda()
    from numba.cuda import bf16, types

    def named(dtype: Any) -> Any:
        name = str(dtype).removeprefix("torch.")
        return (
            bf16.bfloat16 if name == "bfloat16" else getattr(types, name.replace("bool", "boolean"))
        )

    return tuple(
        types.Array(named(part[0]), part[1], "C" if part[2] else "A")
        if isinstance(part, tuple)
        else named(part)
        for part in signature
    )


class Compiled:
    """A kernel compiled for one GPU and one signature.

    It is launched through the driver, because numba's own launch takes several times as long.
    """

    def __init__(self, fn: Callable, options: dict, signature: Signature, device: int) -> None:
        cuda = numba_cuda()
        self.name, self.device = fn.__name__, device
        try:
            with torch.cuda.device(device), cuda.gpus[device]:
                self.kernel = cuda.jit(**options)(fn).compile(numba_types(signature))
                self.function = self.kernel.library.get_cufunc()
        except Exception as error:
            if "too much shared data" in str(error):
                raise too_much_shared(self.name) from error
            raise
        if self.function.attrs.shared > MOST_SHARED_BYTES:  # some GPUs would allow it, but not all
            raise too_much_shared(self.name)
        self.handle = ctypes.c_void_p(int(self.function.handle))
        self.layout = struct.Struct(
            "".join(f"{5 + 2 * p[1]}q" if isinstance(p, tuple) else p.char for p in signature)
        )
        self.size = ctypes.c_size_t(self.layout.size)
        self.buffer_type = ctypes.c_char * self.layout.size

    def launch(self, dims: Sequence[int], arguments: Sequence[Any]) -> None:
        """Queue the kernel on torch's current stream. `dims`: x, y, z of blocks, then threads."""
        fields: list[Any] = []
        for value in arguments:
            if isinstance(value, torch.Tensor):
                # Numba's array: two unused pointers, size, item size, data, shape, byte strides.
                itemsize = value.element_size()
                fields += (0, 0, value.numel(), itemsize, value.data_ptr(), *value.shape)
                fields += [stride * itemsize for stride in value.stride()]
            else:
                fields.append(value)
        buffer = self.buffer_type()
        self.layout.pack_into(buffer, 0, *fields)
        extra = (
            Extra(1, ctypes.addressof(buffer), 2, ctypes.addressof(self.size)) if fields else None
        )
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(self.device))
        call = (self.handle, *dims, 0, stream, None, extra)
        here = torch._C._cuda_getDevice() == self.device
        if not here or (status := driver().cuLaunchKernel(*call)) in NO_CONTEXT:
            with torch.cuda.device(self.device):
                torch.cuda.mem_get_info()  # makes its context current on this thread
                status = driver().cuLaunchKernel(*call)
        if status:
            raise self.failure(status, dims)

    def failure(self, status: int, dims: Sequence[int]) -> Exception:
        most = self.function.attrs.maxthreads
        if dims[3] * dims[4] * dims[5] > most:
            return ValueError(
                f"{self.name} needs so many registers that a block holds only {most} `threads`. "
                "Use more blocks of fewer threads."
            )
        text = ctypes.c_char_p()
        driver().cuGetErrorString(status, ctypes.byref(text))
        return RuntimeError(f"CUDA could not launch {self.name}: {(text.value or b'').decode()}")
