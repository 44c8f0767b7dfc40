"""The "hopper" variants of `linear` and `attention`."""

import pytest
import torch
from gpus import skip_unless_supported
from torch.nn.functional import scaled_dot_product_attention

import d2l_parallel as dp
from d2l_parallel.launch import compiler

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize(
    "m, n, k, dtype",
    [
        (1, 1, 1, torch.float16),
        (130, 300, 330, torch.bfloat16),  # wide tiles, and more than one turn of the ring
        (70, 50, 600, torch.float16),  # the narrowest tiles
        (1160, 70, 20, torch.float16),  # narrow tiles, in a full band and a short one
    ],
)
def test_linear_is_exact_on_whole_numbers(hopper, m, n, k, dtype):
    x, weight = (torch.randint(-2, 3, (rows, k)).to(hopper, dtype) for rows in (m, n))
    got = dp.kernels.linear(x, weight, variant="hopper")
    assert got.equal((x.float() @ weight.float().T).to(dtype))


@pytest.mark.parametrize(
    "heads, queries, keys, head_dim, causal, dtype",
    [
        ((2, 2), 5, 7, 64, False, torch.float16),
        ((1, 1), 70, 400, 128, False, torch.bfloat16),
        ((1, 1), 300, 260, 64, True, torch.bfloat16),
        ((1, 1), 130, 300, 128, True, torch.float16),
    ],
)
def test_attention_matches_torch(hopper, heads, queries, keys, head_dim, causal, dtype):
    batch, count = heads
    q = torch.randn(batch, queries, count, head_dim).to(hopper, dtype).transpose(1, 2)
    k, v = torch.randn(2, *heads, keys, head_dim).to(hopper, dtype)
    want = scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
    got = dp.kernels.attention(q, k, v, causal, variant="hopper")
    torch.testing.assert_close(got.float(), want, atol=4 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_huge_scores_do_not_overflow(hopper, head_dim):
    q = torch.randn(1, 1, 20, head_dim).to(hopper, torch.bfloat16)
    k, v = torch.randn(2, 1, 1, 200, head_dim).to(hopper, torch.bfloat16)
    q[..., ::2, :] *= 1e9
    want = scaled_dot_product_attention(q.double(), k.double(), v.double())
    got = dp.kernels.attention(q, k, v, variant="hopper")
    torch.testing.assert_close(got.double(), want, atol=0.02, rtol=0)


def test_causal_blocks_cover_a_last_group_of_fewer_heads(hopper):
    q = torch.randn(3, 3, 130, 128).to(hopper, torch.float16)
    k, v = torch.randn(2, 3, 1, 9, 128).to(hopper, torch.float16)
    want = scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True, enable_gqa=True
    )
    got = dp.kernels.attention(q, k, v, True, variant="hopper")
    torch.testing.assert_close(got.float(), want, atol=4e-3, rtol=0)


@pytest.mark.gpu
def test_expanded_inputs_need_no_copy_to_be_right():
    skip_unless_supported("hopper", torch.float16)
    row = torch.randint(-2, 3, (1, 1, 1, 64), device="cuda").half()
    x = row[0, 0].expand(300, 64)
    assert dp.kernels.linear(x, x, variant="hopper").equal(x @ x.T)
    q, v = torch.randn(2, 3, 200, 64, device="cuda").half(), row.expand(2, 3, 200, 64)
    k = q[:1, :1].expand_as(q)
    torch.testing.assert_close(dp.kernels.attention(q, k, v, variant="hopper"), v)


@pytest.mark.gpu
def test_hopper_is_the_default_on_its_own_gpu():
    skip_unless_supported("hopper", torch.float16)
    x = torch.randn(1, 1, 64, 64, device="cuda").half()
    with dp.profile() as p:
        dp.kernels.linear(x, x[0, 0]), dp.kernels.attention(x, x, x)
    names = " ".join(event.name for event in p.events())
    assert "linear_hopper" in names and "attention_hopper" in names


@pytest.mark.dev
@pytest.mark.skipif(not compiler.has_compiler(), reason="needs numba-cuda")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize("operation", ["linear", "attention"])
def test_kernel_compiles_with_no_spill_or_serialized_wgmma(link_logs, operation, size, dtype):
    from d2l_parallel.kernels.ops import attention_hopper, linear_hopper

    x = torch.empty(1, 1, 8, 64, dtype=dtype)
    if operation == "linear":
        kernel, args = linear_hopper.make_persistent((128, 256)[size]), [x[0, 0]] * 3
    else:
        kernel = attention_hopper.make_overlapped((64, 128)[size])
        args = [x, x, x, x, True, 1.0, torch.zeros(1).long()]
    compiled = kernel.compile(*args)
    assert compiled.spilled_bytes == 0
    log = link_logs[0]
    assert "wgmma" not in log and "setmaxnreg" not in log  # each is named in its warnings
    assert compiled.ptx.count(".param .align 64") == (3 if operation == "linear" else 4)
    assert ".f64" not in compiled.ptx
