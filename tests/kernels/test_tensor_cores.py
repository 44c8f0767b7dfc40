"""The device functions. Tests with `device` hold the interpreter and a GPU to the same answer."""

import pytest
import torch
from numba import cuda, float32, uint32

import d2l_parallel as dp
from d2l_parallel.kernels import tensor_cores as tc
from d2l_parallel.launch import compiler
from d2l_parallel.launch.assembly import assemble

both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
LANES = torch.arange(32)[:, None]
# From the figures for mma.m16n8k16 in NVIDIA's PTX manual: each element's row and column.
A = (
    LANES // 4 + torch.tensor([0, 0, 8, 8] * 2),
    LANES % 4 * 2 + torch.tensor([0, 1, 0, 1, 8, 9, 8, 9]),
)
B = LANES // 4 + torch.tensor([0, 0, 0, 0]), LANES % 4 * 2 + torch.tensor([0, 1, 8, 9])
C = LANES // 4 + torch.tensor([0, 0, 8, 8]), LANES % 4 * 2 + torch.tensor([0, 1, 0, 1])


@dp.kernel
def one_mma(cs, lefts, rights, lanes):
    lane = cuda.threadIdx.x
    a, b = cuda.local.array(8, lefts.dtype), cuda.local.array(4, lefts.dtype)
    c = cuda.local.array(4, float32)
    for n in range(8):
        a[n], b[n % 4], c[n % 4] = lefts[lane, n], rights[lane, n % 4], cs[lane, n % 4]
    if lane < lanes:
        tc.mma(c, a, b)
    for n in range(4):
        cs[lane, n] = c[n]


@dp.kernel
def loads(source, rows, cols, plain, transposed):
    lane = cuda.threadIdx.x
    tile = cuda.shared.array((32, 64), source.dtype, alignment=16)
    for col in range(0, 64, 8):
        tc.copy(tile, (lane, col), source, (lane, col))
    cuda.syncthreads()
    a, b = cuda.local.array(8, source.dtype), cuda.local.array(8, source.dtype)
    tc.ldmatrix(a, tile, (rows[lane], cols[lane]))
    tc.ldmatrix_transposed(b, tile, (rows[lane], cols[lane]))
    for n in range(8):
        plain[lane, n], transposed[lane, n] = a[n], b[n]


@dp.kernel
def copies(source, out, commit, pending, barrier, neighbour):
    lane = cuda.threadIdx.x
    memory = cuda.shared.array(0, source.dtype, alignment=16)
    tile = tc.with_shape(memory, 32, 16)
    tc.copy_async(tile, (lane, 0), source, (lane, 0), lane < len(source))
    if commit:
        tc.commit_copies()
    tc.copy_async(tile, (lane, 8), source, (lane, 8), lane < len(source))
    if commit:
        tc.commit_copies()
    if pending == 1:
        tc.wait_for_copies(1)
    elif pending == 2:
        tc.wait_for_copies(2)
    if barrier:
        cuda.syncthreads()
    tc.copy(out, (lane, 0), tile, (lane ^ neighbour, 0))
    tc.wait_for_copies(0)


def whole(*shape, dtype=torch.float16, device="cpu"):
    return torch.randint(-9, 10, shape, device=device).to(dtype)


@both_types
def test_mma_has_the_manuals_layout(device, dtype):
    a, b, c = whole(16, 16, dtype=dtype), whole(8, 16, dtype=dtype), whole(16, 8).float()
    cs = c[C].to(device)
    one_mma[1, 32](cs, a[A].to(device), b[B].to(device), 32)
    assert torch.equal(cs.cpu(), (c + a.float() @ b.float().T)[C])


@both_types
def test_mma_takes_its_first_operand_as_words(device, dtype):
    @dp.kernel
    def on_words(cs, lefts, rights):
        lane = cuda.threadIdx.x
        a, b = cuda.local.array(4, uint32), cuda.local.array(4, rights.dtype)
        c = cuda.local.array(4, float32)
        for n in range(4):
            a[n], b[n], c[n] = lefts[lane, n], rights[lane, n], 0
        tc.mma(c, a, b)
        for n in range(4):
            cs[lane, n] = c[n]

    a, b = whole(16, 16, dtype=dtype), whole(8, 16, dtype=dtype)
    cs = torch.ones(32, 4, device=device)
    on_words[1, 32](cs, a[A].view(torch.int32).to(device), b[B].to(device))
    assert torch.equal(cs.cpu(), (a.float() @ b.float().T)[C])


@both_types
def test_ldmatrix_deals_out_the_rows_that_the_lanes_name(device, dtype):
    source, rows, cols = (
        torch.randn(32, 64).to(dtype),
        torch.randperm(32),
        torch.randint(8, (32,)) * 8,
    )
    got = torch.zeros(2, 32, 8, dtype=dtype, device=device)
    loads[1, 32](source.to(device), rows.to(device), cols.to(device), *got)
    squares = source[rows[:, None], cols[:, None] + torch.arange(8)].view(4, 8, 8)
    n = torch.arange(8)
    index = n // 2, LANES // 4, LANES % 4 * 2 + n % 2
    assert torch.equal(got.cpu(), torch.stack([squares[index], squares.mT[index]]))


@pytest.mark.parametrize(("swizzle", "conflicts"), [(0, 8), (8, 1)])
def test_ldmatrix_is_counted_by_squares(swizzle, conflicts):
    rows = torch.arange(32)
    found = loads.inspect[1, 32](whole(32, 64), rows, rows % 8 * swizzle, *whole(2, 32, 8))
    counted = [row["bank_conflicts"] for row in found.rows() if "ldmatrix" in row["source"]]
    assert counted == [conflicts] * 2
    assert found.rows()[0]["sectors_per_request"] == 32  # 16 bytes from each of 32 rows


@both_types
def test_a_copy_outside_the_source_gives_zeros(device, dtype):
    source = whole(20, 16, dtype=dtype, device=device)
    out = torch.ones(32, 8, dtype=dtype, device=device)
    copies[1, 32, 0, 1024](source, out, True, 1, True, 0)
    assert torch.equal(out[:20], source[:, :8]) and not out[20:].any()
    assert (source._version, out._version) == (0, 1)


@both_types
def test_store_pair_rounds_to_even_and_exp2_is_close(device, dtype):
    @dp.kernel
    def both(x, pairs, powers):
        i = cuda.threadIdx.x
        tc.store_pair(pairs, (i, 0), x[i, 0], x[i, 1])
        powers[i] = tc.exp2(x[i, 0])

    x = 10 * torch.randn(32, 2, device=device)
    x[:3] = torch.tensor([[-torch.inf, 2049], [-130, 257], [0, 1e5]])
    pairs, powers = torch.zeros_like(x, dtype=dtype), torch.ones(32, device=device)
    both[1, 32](x, pairs, powers)
    assert torch.equal(pairs, x.to(dtype)) and powers[:3].tolist() == [0, 0, 1]
    torch.testing.assert_close(powers[3:], x[3:, 0].exp2(), rtol=1e-6, atol=0)


def only_hazard(inspection):
    [hazard] = inspection.hazards
    dp.plot(inspection)
    return hazard.kind, " ".join(hazard.message.split())


@pytest.mark.parametrize(("threads", "lanes"), [(32, 16), (16, 32), (48, 48)])
def test_a_warp_that_is_not_whole(threads, lanes):
    found = one_mma.inspect[1, threads](torch.ones(48, 4), whole(48, 8), whole(48, 4), lanes)
    kind, message = only_hazard(found)
    assert kind == "barrier" and "only 16 of its warp's 32 lanes" in message


def test_lanes_at_different_mmas():
    @dp.kernel
    def split(x):
        a, c = cuda.local.array(8, x.dtype), cuda.local.array(4, float32)
        a.fill(1)
        c.fill(0)
        if cuda.threadIdx.x < 8:
            tc.mma(c, a, a[:4])
        else:
            tc.mma(c, a, a[4:])

    assert "only 8 of" in only_hazard(split.inspect[1, 32](whole(1)))[1]


@pytest.mark.parametrize(
    ("source", "col", "says"),
    [
        (whole(32, 64), 4, "8 bytes past a multiple of 16"),
        (whole(32, 68), 0, "reads 16 bytes at source[1, 0]"),
        (whole(32, 72)[:, 1:], 0, "2 bytes past"),
        (whole(32, 128)[:, ::2], 0, "has gaps"),
    ],
)
def test_misaligned_addresses(source, col, says):
    found = loads.inspect[1, 32](source, torch.arange(32), torch.full((32,), col), *whole(2, 32, 8))
    assert {hazard.kind for hazard in found.hazards} == {"misaligned"}
    assert says in " ".join(found.hazards[0].message.split())


def test_shared_array_that_was_not_asked_to_be_aligned():
    @dp.kernel
    def forgetful(x):
        tile = cuda.shared.array(8, x.dtype)
        tc.copy(tile, (0,), x, (0,))

    assert "not made with alignment=16" in only_hazard(forgetful.inspect[1, 1](whole(8)))[1]


@pytest.mark.parametrize(
    ("commit", "pending", "barrier", "neighbour", "safe"),
    [
        (True, 1, True, 1, True),
        (True, 1, False, 0, True),  # a thread's own copy needs no barrier
        (True, 0, True, 1, False),  # no wait
        (True, 0, False, 0, False),
        (True, 2, True, 1, False),  # a wait that leaves this group pending
        (False, 1, True, 1, False),  # copies that are in no group are not waited for
        (True, 1, False, 1, False),  # the neighbour may not have waited yet
    ],
)
def test_a_tile_read_before_its_copy_was_waited_for(commit, pending, barrier, neighbour, safe):
    launch = copies.inspect[1, 32, 0, 1024]
    found = launch(whole(32, 16), whole(32, 8), commit, pending, barrier, neighbour)
    if safe:
        assert not found.hazards
    else:
        kind, message = only_hazard(found)
        assert kind == "race" and "tc.copy(out" in message


@pytest.mark.parametrize("wait", [True, False])
def test_a_tile_written_while_a_copy_is_on_its_way(wait):
    @dp.kernel
    def hasty(x, wait):
        tile = cuda.shared.array(8, x.dtype, alignment=16)
        tc.copy_async(tile, (0,), x, (0,), True)
        tc.commit_copies()
        cuda.syncthreads()
        tile[3] = 0
        if wait:
            tc.wait_for_copies(0)

    kind, message = only_hazard(hasty.inspect[1, 1](whole(8), wait))
    assert kind == "race" and "writes tile[3] before thread 0 of block 0 has waited" in message


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="`b`, give a local array of float16 or bfloat16"):
        one_mma[1, 32](torch.ones(32, 4), torch.ones(32, 8), torch.ones(32, 4), 32)
    with pytest.raises(ValueError, match="needs 1024 shared bytes"):
        copies[1, 32, 0, 512](whole(32, 16), whole(32, 8), True, 1, True, 0)


@pytest.mark.parametrize(
    ("dtype", "capability", "instructions"),
    [
        (torch.float16, (8, 0), ["m16n8k16.row.col.f32.f16.f16.f32", "wait_group 2;"]),
        (torch.bfloat16, (8, 0), ["m16n8k16.row.col.f32.bf16.bf16.f32", "wait_group 2;"]),
        (torch.float16, (7, 5), ["m16n8k8.row.col.f32.f16.f16.f32", "st.shared.v2.b64"]),
    ],
)
def test_each_is_its_instruction_and_assembles(dtype, capability, instructions, to_ptx, launched):
    cpu = torch.device("cpu")
    test_mma_has_the_manuals_layout(cpu, dtype)
    test_ldmatrix_deals_out_the_rows_that_the_lanes_name(cpu, dtype)
    test_a_copy_outside_the_source_gives_zeros(cpu, dtype)
    text = "".join(assemble(k._fn, {}, types, set(), capability).ptx for k, types in launched)
    for instruction in [*instructions, "x4.trans", "ld.global.v4"]:
        assert instruction in text
    assert ("m16n8k8" in text) != ("cp.async" in text)


@pytest.mark.gpu
def test_a_t4s_ptx_has_the_same_layouts(t4):
    gpu = torch.device("cuda")
    test_mma_has_the_manuals_layout(gpu, torch.float16)
    source, out = whole(20, 16, device=gpu), torch.ones(32, 8, device=gpu).half()
    copies[1, 32, 0, 1024](source, out, True, 1, True, 0)
    assert torch.equal(out[:20], source[:, :8]) and not out[20:].any()
    assert "m16n8k8" in t4[0] and "cp.async" not in t4[1]


@pytest.mark.parametrize(
    ("capability", "dtype", "says"),
    [
        ((7, 0), torch.float16, "linear needs .* 7.5 or more, but this one has 7.0"),
        ((7, 5), torch.bfloat16, r"8.0 for bfloat16, but this GPU has 7.5.*half\(\)"),
    ],
)
def test_an_old_gpu_is_named(monkeypatch, capability, dtype, says):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with pytest.raises(RuntimeError, match=says):
        compiler.require_tensor_cores("linear", 0, dtype)


@cuda.jit(device=True, forceinline=True)
def copy_row(out, rows):
    row = rows[0]
    tc.copy(out, (0,), row, (0,))


@dp.kernel
def first_row(out, x):
    copy_row(out, x)


@dp.kernel
def first_column(out, x):
    tc.copy(out, (0, 0), x.T, (0, 0))


def test_copy_with_gaps_or_mixed_types_is_refused_on_both_devices(device):
    x = torch.arange(128, device=device).view(8, 16).half()
    out = torch.zeros(8, dtype=x.dtype, device=device)
    for gaps in (x.T, x[:, ::2]):
        with pytest.raises((ValueError, dp.KernelHazard), match="last axis has gaps"):
            first_row[1, 1](out, gaps)
    with pytest.raises((TypeError, dp.KernelHazard), match="gaps|got a transpose"):
        first_column[1, 1](out[None], x)
    with pytest.raises(TypeError, match="float16"):
        first_row[1, 1](out, x.bfloat16())
    assert not out.any()
    first_row[1, 1](out, x[1:, 8:])
    assert out.equal(x[1, 8:])
    first_column[1, 1](out[None], x.T)
    assert out.equal(x[0, :8])


def test_compiler_refuses_mixed_types_and_guards_against_gaps(to_ptx):
    vector, half, brain = (torch.float16, 1, True), torch.float16, torch.bfloat16
    with pytest.raises(TypeError, match="one type"):
        to_ptx(first_row, [vector, (brain, 2, True)])
    guarded = ["trap" in to_ptx(first_row, [vector, (half, 2, dense)]) for dense in (True, False)]
    assert guarded == [False, True]
    assert (first_row._wide, first_column._wide) == ({0, 1}, {0})
