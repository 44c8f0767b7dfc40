from types import SimpleNamespace

import pytest
import torch

from d2l_parallel.kernels import compiler, launcher


@pytest.fixture
def to_ptx(monkeypatch):
    """Compile a kernel for a T4, with no GPU."""
    if not compiler.has_compiler():
        pytest.skip("needs numba-cuda")
    cuda = compiler.numba_cuda()
    t4 = SimpleNamespace(compute_capability=(7, 5))
    if not torch.cuda.is_available():
        monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: t4)

    def compile_kernel(kernel, signature):
        types = compiler.numba_types(signature)
        ptx, _ = cuda.compile_ptx(kernel.__wrapped__, types, cc=t4.compute_capability)
        assert ".target sm_75" in ptx
        return ptx

    return compile_kernel


@pytest.fixture
def launched(monkeypatch):
    """Collect the (kernel, signature) of every launch."""
    seen = set()
    checked = launcher.Kernel._checked

    def noting(self, args, grad):
        values, signature, device = checked(self, args, grad)
        seen.add((self, signature))
        return values, signature, device

    monkeypatch.setattr(launcher.Kernel, "_checked", noting)
    return seen
