"""Device functions for Hopper: TMA, mbarriers and `wgmma`. A GPU needs compute capability 9.0.

On a GPU, each compiles to a few PTX instructions. On a CPU, the interpreter emulates it and checks
that the kernel waits where it must. As in `tensor_cores`, the destination is the first argument.

`smem` is a float16 or bfloat16 matrix in shared memory, made with `alignment=1024`, whose rows have
64 elements. Its tiles have the 128-byte swizzle of `tiles.swizzled`, and start at a row that is a
multiple of 8. `barriers` is a shared array of uint64, with one element for each mbarrier.
A warpgroup is four consecutive warps, starting at a thread whose index is a multiple of 128.

A kernel does not pass `builder`. The compiler supplies it.
"""

from typing import Any

from numba import types

from ..launch.inline_ptx import WORD, device_function, operands, ptx

__all__ = ["arrive", "commit_stores", "expect_bytes", "fence_proxy", "init_barrier"]
__all__ += ["lower_registers", "named_arrive", "named_sync", "raise_registers", "tma_load"]
__all__ += ["tma_store", "wait", "wait_for_stores", "wgmma", "wgmma_commit", "wgmma_fence"]
__all__ += ["wgmma_transposed", "wgmma_wait"]


@device_function()
def init_barrier(builder: Any, barriers: Any, i: Any, arrivals: Any) -> None:
    """Set up `barriers[i]`, so that each of its phases needs this many `arrivals`.

    One thread calls it, and `cuda.syncthreads()` must come before any other thread uses it.
    """
    text = "mbarrier.init.shared::cta.b64 [$0], $1; fence.proxy.async.shared::cta;"
    ptx(builder, text, "r r", barriers.mbarrier(i), arrivals.cast(types.int32))


@device_function()
def arrive(builder: Any, barriers: Any, i: Any) -> None:
    """Count this thread as one arrival at `barriers[i]`, and go on without waiting."""
    ptx(builder, "mbarrier.arrive.shared::cta.b64 _, [$0];", "r", barriers.mbarrier(i))


@device_function()
def expect_bytes(builder: Any, barriers: Any, i: Any, nbytes: Any) -> None:
    """Arrive at `barriers[i]`, and make its phase also wait for `nbytes` bytes of TMA loads."""
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    ptx(builder, text, "r r", barriers.mbarrier(i), nbytes.cast(types.int32))


@device_function()
def wait(builder: Any, barriers: Any, i: Any, parity: Any) -> None:
    """Wait until `barriers[i]` has completed a phase with this `parity`: 0, then 1, 0, 1 and so on.

    It really waits while the present phase has that parity. So on a new barrier, which is in
    phase 0, a wait with parity 1 returns at once.
    """
    text = "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
    text += "@!done bra AGAIN; }"
    ptx(builder, text, "r r", barriers.mbarrier(i), parity.cast(types.int32))


@device_function()
def tma_load(
    builder: Any, smem: Any, row: Any, source: Any, index: Any, barriers: Any, i: Any
) -> None:
    """Start copying a 64 × 64 tile from global to shared memory. One thread calls it.

    Args:
        smem: The destination.
        row: The first of the 64 rows that it fills.
        source: An argument of the kernel, whole, with 2 to 5 axes. The tile spans the last two.
        index: The tile's first element. Whatever lies outside `source` is filled with zeros.
        barriers: The array of mbarriers.
        i: The barrier that counts the tile's 8,192 bytes as they land, zeros included.
    """
    smem.require_type_of(source)
    axes = source.kind.ndim
    text = f"cp.async.bulk.tensor.{axes}d.shared::cluster.global.mbarrier::complete_tx::bytes "
    text += f"[$0], [$1, {operands(3, axes)}], [$2];"
    places = smem.row_address(row), source.tensor_map(), barriers.mbarrier(i)
    ptx(builder, text, "r l r" + " r" * axes, *places, *source.coordinates(index))


@device_function()
def tma_store(builder: Any, target: Any, index: Any, smem: Any, row: Any) -> None:
    """Start copying a 64 × 64 tile from shared to global memory. One thread calls it.

    Args:
        target: An argument of the kernel, whole, with 2 to 5 axes. The tile spans the last two.
        index: Where the tile's first element goes. Whatever lies past the end is left out.
        smem: The source.
        row: The first of its 64 rows.
    """
    smem.require_type_of(target)
    axes = target.kind.ndim
    text = f"cp.async.bulk.tensor.{axes}d.global.shared::cta.bulk_group "
    text += f"[$0, {operands(2, axes)}], [$1];"
    places = target.tensor_map(), smem.row_address(row)
    ptx(builder, text, "l r" + " r" * axes, *places, *target.coordinates(index))


@device_function()
def commit_stores(builder: Any) -> None:
    """Put the TMA stores that this thread has started since its last commit in one group."""
    ptx(builder, "cp.async.bulk.commit_group;", "")


@device_function()
def wait_for_stores(builder: Any, pending: Any) -> None:
    """Wait until only this thread's latest `pending` groups of stores may still read their tiles.

    `pending` must be a constant. The tiles of the other groups may then be overwritten.
    """
    ptx(builder, "cp.async.bulk.wait_group.read $0;", "n", pending.cast(types.int32))


@device_function()
def fence_proxy(builder: Any) -> None:
    """Let TMA and `wgmma` see what this thread has stored in shared memory.

    They go through the asynchronous proxy, a path to memory that a barrier alone does not order.
    Each writer calls this before the barrier.
    """
    ptx(builder, "fence.proxy.async.shared::cta;", "")


@device_function()
def wgmma_fence(builder: Any, acc: Any) -> None:
    """Hand the accumulator `acc` to the tensor cores. The whole warpgroup must call it.

    It must come before the first `wgmma`, and again after the threads have used any of the
    registers that a `wgmma` uses.
    """
    acc.pin()
    ptx(builder, "wgmma.fence.sync.aligned;", "")


@device_function(literal=1)
def wgmma(
    builder: Any, acc: Any, n: Any, smem: Any, a_row: Any, b_row: Any, k: Any, accumulate: Any
) -> None:
    """Start adding `A @ B.T` to `acc`, for a 64 × 16 A and an n × 16 B in shared memory.

    The whole warpgroup must call it. Each warp holds 16 rows of the accumulator, in the layout of
    `tensor_cores.mma`: a lane's element `j` is at `tiles.fragment_index(j, 16)`.

    Args:
        acc: A local array of `n // 2` float32 elements.
        n: A multiple of 8, up to 256. Write a number, or the name of a global or a closure's.
        smem: The matrix that holds both tiles.
        a_row: The first row of A.
        b_row: The first row of B.
        k: The first of the 16 columns of both: 0, 16, 32 or 48.
        accumulate: If false, the product replaces what `acc` held.
    """
    size, half = n.kind.literal_value // 2, smem.half()
    text = f"{{ .reg .pred add; setp.ne.b32 add, ${size + 2}, 0; "
    text += f"wgmma.mma_async.sync.aligned.m64n{2 * size}k16.f32.{half}.{half} "
    text += f"{operands(0, size)}, ${size}, ${size + 1}, add, 1, 1, 0, 0; }}"
    tiles = smem.descriptor(a_row, k), smem.descriptor(b_row, k)
    acc.update(size, text, "l l r", *tiles, accumulate.flag())


@device_function()
def wgmma_transposed(
    builder: Any, acc: Any, a: Any, smem: Any, b_row: Any, accumulate: Any
) -> None:
    """Start adding `A @ B` to `acc`, for a 64 × 16 A in registers and a 16 × 64 B in shared memory.

    The whole warpgroup must call it. This is attention's `P @ V`.

    Args:
        acc: A local array of 32 float32 elements, or 64 for the wider B.
        a: The lane's 8 elements of its warp's 16 rows of A, as for `tensor_cores.mma`.
        smem: The matrix that holds B.
        b_row: The first of B's 16 rows. For a 16 × 128 B, give a pair: the first rows of its left
            and right halves. The right half must be further down.
        accumulate: If false, the product replaces what `acc` held.
    """
    a.require_type_of(smem)
    half = smem.half()
    wide = isinstance(b_row.kind, types.BaseTuple)
    size = 64 if wide else 32
    text = f"{{ .reg .pred add; setp.ne.b32 add, ${size + 5}, 0; "
    text += f"wgmma.mma_async.sync.aligned.m64n{2 * size}k16.f32.{half}.{half} "
    text += f"{operands(0, size)}, {operands(size, 4)}, ${size + 4}, add, 1, 1, 1; }}"
    tile = smem.wide_descriptor(b_row) if wide else smem.descriptor(b_row)
    inputs = *map(builder.load, a.words(WORD, 4)), tile, accumulate.flag()
    acc.update(size, text, "r r r r l r", *inputs)


@device_function()
def wgmma_commit(builder: Any) -> None:
    """Put each `wgmma` that this warpgroup has started since its last commit in one group."""
    ptx(builder, "wgmma.commit_group.sync.aligned;", "")


@device_function()
def wgmma_wait(builder: Any, acc: Any, pending: Any) -> None:
    """Wait until only this warpgroup's latest `pending` groups of `wgmma` may still be running.

    `pending` must be a constant. `acc` is the accumulator that you will use next. Naming it stops
    the compiler from moving that use above the wait.
    """
    ptx(builder, "wgmma.wait_group.sync.aligned $0;", "n", pending.cast(types.int32))
    acc.pin()


@device_function()
def named_sync(builder: Any, number: Any, threads: Any) -> None:
    """Wait until this many `threads`, in whole warps, have reached the named barrier `number`.

    The numbers are 1 to 15. Number 0 belongs to `cuda.syncthreads()`.
    """
    ptx(builder, "bar.sync $0, $1;", "r r", number.cast(types.int32), threads.cast(types.int32))


@device_function()
def named_arrive(builder: Any, number: Any, threads: Any) -> None:
    """Count towards the `threads` of the named barrier `number`, and go on without waiting."""
    ptx(builder, "bar.arrive $0, $1;", "r r", number.cast(types.int32), threads.cast(types.int32))


@device_function()
def lower_registers(builder: Any, count: Any) -> None:
    """Give up all but `count` registers per thread, for other warpgroups of the block to take.

    The whole warpgroup must call it. `count` is a constant multiple of 8, from 24 to 256. The
    kernel needs `@cuda.jit(launch_bounds=(threads, 1))`.
    """
    ptx(builder, "setmaxnreg.dec.sync.aligned.u32 $0;", "n", count.cast(types.int32))


@device_function()
def raise_registers(builder: Any, count: Any) -> None:
    """Take `count` registers per thread, once others have called `lower_registers`."""
    ptx(builder, "setmaxnreg.inc.sync.aligned.u32 $0;", "n", count.cast(types.int32))
