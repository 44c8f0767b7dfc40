"""`rms_norm`, `rope` and `swiglu`, against torch and against complex numbers."""

import pytest
import torch
import torch.nn.functional as F
from gpus import skip_unless_supported
from torch.testing import assert_close

from d2l_parallel import kernels

every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture
def random(device, dtype):
    skip_unless_supported(None, dtype, device)
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


@every_type
@pytest.mark.parametrize("shape", [(1,), (2, 3, 577), (2, 4200), (0, 4)])
def test_rms_norm_of_a_view_with_large_values(random, shape):
    x, weight = 300 * random(*shape, 2)[..., 1], random(shape[-1])
    want = F.rms_norm(x.double(), weight.shape, weight.double(), eps=1e-5)
    assert_close(kernels.rms_norm(x, weight), want.to(x.dtype))


@every_type
@pytest.mark.parametrize("heads", [None, 7])
def test_rope_multiplies_each_pair_by_a_unit_complex_number(random, device, heads):
    x = random(2, 9, 3, 64).transpose(1, 2)
    positions = torch.tensor([0, 5, 100_000], device=device)
    frequencies = torch.rand(32, device=device)
    turn = torch.exp(1j * (positions[:, None, None] * frequencies).double())
    pairs = torch.complex(*x.double().chunk(2, -1)) * turn
    want = torch.cat([pairs.real, pairs.imag], -1).to(x.dtype)
    if heads:
        want[:, :, heads:] = x[:, :, heads:]
    assert_close(kernels.rope(x, positions, frequencies, heads), want)


@every_type
@pytest.mark.parametrize("shape", [(2,), (2, 3, 600), (3, 0)])
def test_swiglu_with_gates_of_any_size(random, shape):
    gate_up = 40 * random(*shape)
    gate, up = gate_up.double().split([shape[-1] // 2] * 2, -1)
    assert_close(kernels.swiglu(gate_up), (F.silu(gate) * up).to(gate_up.dtype))


def test_all_three_compile_in_float32_alone_and_work_under_torch_compile(launched, to_ptx):
    def layer(x, positions, frequencies):
        x = kernels.rope(kernels.rms_norm(x, x[0, 0], 1e-6), positions, frequencies, 1)
        return kernels.swiglu(x)

    inputs = torch.randn(3, 2, 8).half(), torch.arange(3), torch.rand(4)
    assert torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs).equal(layer(*inputs))
    for kernel, signature in launched:  # the sine of a huge angle has a path in float64
        assert kernel.__name__ == "rope_kernel" or ".f64" not in to_ptx(kernel, signature)
    assert not kernels.ops.llama.rope_kernel.inspect[1, 256](*inputs, inputs[0], 1).warnings


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda x, n: kernels.rms_norm(x, x[0, 0, :3]), r"\(..., size\) and \(size,\)"),
        (lambda x, n: kernels.rms_norm(x, x[0, 0].half()), r"weight.to\(x.dtype\)"),
        (lambda x, n: kernels.rms_norm(x, x[0, 0], None), "`eps` must be a number"),
        (lambda x, n: kernels.swiglu(x[..., :3]), "even length"),
        (lambda x, n: kernels.swiglu(x.double()), "does not take torch.float64"),
        (lambda x, n: kernels.rope(x, n.float(), x[0, 0, :2]), "int32 or int64"),
        (lambda x, n: kernels.rope(x, n[:2], x[0, 0, :2]), "must be"),
        (lambda x, n: kernels.rope(x, n, x[0, 0]), "head_dim / 2"),
        (lambda x, n: kernels.rope(x, n, x[0, 0, :2].half()), r"frequencies.float\(\)"),
        (lambda x, n: kernels.rope(x, n, x[0, 0, :2], 3), "from 0 to 2"),
    ],
)
def test_bad_input_is_named(call, says):
    with pytest.raises((TypeError, ValueError), match=says):
        call(torch.ones(3, 2, 4), torch.arange(3))
