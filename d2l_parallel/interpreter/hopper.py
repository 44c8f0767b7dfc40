"""The interpreter's version of `kernels.hopper`, by the same names."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from . import mbarriers
from .accesses import Access, load, select, store
from .arithmetic import BOOL, FLOAT32, FLOAT64, HALVES, cast
from .arrays import View, as_index, contiguous_strides
from .fragments import dealt, joined, require, require_index
from .groups import Group, Lanes, uniform
from .hazards import Culprit
from .limits import TMA_TILE, WARP, WARPGROUP
from .memory import Buffer
from .program import Op
from .transfers import Completion, Transfer, Transfers
from .warps import warp_op

if TYPE_CHECKING:
    from .scheduler import Batch

ROW = 64  # elements in a row of shared memory, which is the swizzle's 128 bytes
TILE_ALIGNMENT = 1024  # the swizzle repeats every 8 rows
DEPTH = 16  # of a wgmma
REGISTER_COUNTS = range(24, 257, 8)


def transfers_of(batch: "Batch") -> Transfers:
    assert batch.transfers is not None
    return batch.transfers


class Tile:
    """Some rows of a swizzled matrix in shared memory."""

    def __init__(self, batch: "Batch", smem: View, row: Any, rows: int, action: str) -> None:
        require(smem, "shared", HALVES)
        if tuple(map(uniform, (*smem.shape[1:], *smem.strides()))) != (ROW, 2 * ROW, 2):
            raise TypeError(f"`{smem.name(0)}` must be a matrix whose rows have {ROW} elements.")
        top = uniform(as_index(row))
        start = uniform(smem.offset(1)) + top * 2 * ROW
        self.batch = batch
        self.array = smem.array
        self.buffer = batch.buffers[smem.array.memory]
        self.first = select(batch, smem, (top, 0), action)
        last = select(batch, smem, (top + rows - 1, 0), action, self.first.exists)
        self.exists = bool(np.all(last.exists))
        if smem.array.alignment < TILE_ALIGNMENT or start % TILE_ALIGNMENT:
            what = f"{{}} uses a swizzled tile at row {top} of {smem.name(0)}, but "
            loose = smem.array.alignment < TILE_ALIGNMENT
            what += "it was not made with alignment=1024." if loose else "that is no multiple of 8."
            batch.report("misaligned tile", what, self.culprit(action))
        self.width = 2 // self.buffer.unit  # of an element
        self.span = range(start // self.buffer.unit, (start + rows * 2 * ROW) // self.buffer.unit)
        down, across = np.ogrid[:rows, :ROW]
        self.places = down * ROW + (across ^ down % 8 * 8)  # where each element is stored

    def culprit(self, action: str, time: int = 0) -> Culprit:
        batch = self.batch
        place = (action, self.array.name, self.first.element(0), time or batch.launch.time + 1)
        return batch.culprit(batch.ids[0], *place)

    def elements(self) -> np.ndarray:
        return self.buffer.data[self.span.start : self.span.stop].view(self.array.dtype)

    def transfer(self, action: str, time: int, completion: Completion) -> Transfer:
        starter = self.culprit(action, time)
        return Transfer(self.span, action == "tma_load", starter, self.batch.ids[0], completion)

    def read(self, action: str, time: int, columns: slice = slice(None)) -> np.ndarray:
        """Start to read these columns, and return them without the swizzle."""
        places = self.places[:, columns]
        if not self.exists:
            return np.zeros(places.shape, self.array.dtype)
        transfers = transfers_of(self.batch)
        reader = self.transfer(action, time, transfers.groups_of(action).open)
        transfers.start_reading(self.buffer, self.span.start + places.ravel() * self.width, reader)
        return self.elements()[places]

    def fill(self, values: np.ndarray, completion: Completion) -> None:
        """Start to overwrite it. Any ordinary access to what it held must be behind this thread."""
        batch, buffer = self.batch, self.buffer
        access = Access(batch, self.first, "store", self.places.size)
        for history in buffer.histories:
            access.check(history)
        self.elements()[self.places] = values
        buffer.written[access.at] = True  # type: ignore[index]
        batch.launch.changes += 1
        if batch.launch.log is not None:
            batch.launch.log.add_access(access, self.elements().copy(), request=False)
        transfers = transfers_of(batch)
        transfers.stored[buffer][access.at] = 0  # it needs no proxy fence
        time = batch.launch.synchronized(batch.instruction, "tma_load", batch.ids)
        transfers.add(buffer, self.transfer("tma_load", time, completion))


def corner_of(tensor: View, index: Any, smem: View) -> tuple[int, ...]:
    """Return where a TMA copy begins. Each thread that calls it makes a copy of its own."""
    require(smem, "shared", HALVES)
    require(tensor, "global", [smem.array.dtype])
    require_index(tensor, index)
    return tuple(uniform(as_index(i)) for i in index)


@contextlib.contextmanager
def box(batch: "Batch", tensor: View, corner: tuple[int, ...], action: str) -> Iterator[View]:
    """Give the running thread a lane for each element of a tile. Those are not its requests."""
    down, across = np.divmod(np.arange(TMA_TILE**2), TMA_TILE)
    index = (*corner[:-2], corner[-2] + down, corner[-1] + across)
    group, log, batch.launch.log = batch.group, batch.launch.log, None
    batch.enter(Group(Lanes(np.repeat(batch.ids, len(down))), {}))
    try:
        yield select(batch, tensor, index, action, wanted=tensor.indexed(index)[1])
    finally:
        batch.launch.log = log
        batch.enter(group)


def tma_load(
    batch: "Batch", smem: View, row: Any, source: View, index: Any, barriers: View, i: Any
) -> None:
    uniform(batch.ids)
    corner = corner_of(source, index, smem)
    tile = Tile(batch, smem, row, TMA_TILE, "store")
    barrier = mbarriers.mbarrier(batch, barriers, i)
    with box(batch, source, corner, "load") as elements:
        values = load(batch, elements)
    if batch.launch.log is not None:
        batch.launch.log.copied.add(source.array)
    if tile.exists:
        tile.fill(values.reshape(TMA_TILE, TMA_TILE), barrier.phases[-1].completion)
        barrier.log("load", range(uniform(row), uniform(row) + TMA_TILE))
    barrier.count(landed=values.nbytes)


def tma_store(batch: "Batch", target: View, index: Any, smem: View, row: Any) -> None:
    uniform(batch.ids)
    corner = corner_of(target, index, smem)
    if min(corner) < 0:
        raise ValueError(f"A TMA store cannot begin at a negative index, but got {corner}.")
    tile = Tile(batch, smem, row, TMA_TILE, "load")
    values = tile.read(
        "tma_store", batch.launch.synchronized(batch.instruction, "tma_store", batch.ids)
    )
    with box(batch, target, corner, "store") as elements:
        store(batch, elements, values.ravel())


def commit(action: str, batch: "Batch") -> None:
    transfers_of(batch).groups_of(action).commit()


def wait_for(action: str, batch: "Batch", pending: int) -> None:
    time = batch.launch.synchronized(batch.instruction, f"{action}_wait", batch.ids)
    transfers_of(batch).groups_of(action).wait(pending, batch.ids, time)


def commit_stores(batch: "Batch") -> None:
    uniform(batch.ids)
    commit("tma_store", batch)


def wait_for_stores(batch: "Batch", pending: Any) -> None:
    uniform(batch.ids)
    wait_for("tma_store", batch, uniform(pending))


def fence_proxy(batch: "Batch") -> None:
    time = batch.launch.synchronized(batch.instruction, "fence", batch.ids)
    transfers_of(batch).fence_proxy(batch.ids, time)


class Registers:
    """A warpgroup's fragments, as the operand of a wgmma."""

    def __init__(self, batch: "Batch", view: View, kinds: Collection, size: int) -> None:
        self.batch = batch
        require(view, "local", kinds)
        shape, strides = (tuple(map(uniform, part)) for part in (view.shape, view.strides()))
        if math.prod(shape) != size or strides != contiguous_strides(shape, view.array.dtype):
            raise TypeError(
                f"`{view.name(0)}` must be a fragment of {size} elements, side by side."
            )
        self.first = view.indexed((0,) * len(shape))[0]
        self.kind = view.array.dtype
        self.buffer: Buffer = batch.buffers[view.array.memory]
        start = uniform(self.first.offset(self.buffer.unit))
        self.span = range(start, start + size)
        self.at = batch.owners("local", self.buffer)[:, None] + self.span

    def hand_over(self, time: int, writes: bool, reads: bool) -> np.ndarray:
        """Give them to the tensor cores, and return the matrix that they hold."""
        batch, transfers = self.batch, transfers_of(self.batch)
        place = ("wgmma", self.first.array.name, self.first.element(0), time)
        starter = batch.culprit(batch.ids[0], *place)
        completion = transfers.groups_of("wgmma").open
        transfer = Transfer(self.span, writes, starter, batch.ids[0], completion)
        transfers.start_on_registers(self.buffer, self.at, transfer)
        if reads and not self.buffer.written[self.at].all():  # type: ignore[index]
            what = f"{{}} starts a wgmma that reads {starter.array} before it has all been written."
            batch.report("uninitialized", what, starter)
        held = cast(FLOAT64, self.buffer.data[self.at].view(self.kind))
        return joined(held.reshape(WARPGROUP // WARP, WARP, -1), 16)

    def accumulate(self, product: np.ndarray, add: bool, time: int) -> None:
        old = self.hand_over(time, writes=True, reads=add)
        rows = product.reshape(old.shape) + (old if add else 0)
        squares = rows.reshape(len(rows), 2, 8, -1, 8).transpose(0, 3, 1, 2, 4)
        values = np.float32(dealt(squares)).reshape(WARPGROUP, -1)
        # This store is the wgmma's own, so it neither races with it nor needs a fence.
        transfers, self.batch.transfers = self.batch.transfers, None
        store(self.batch, self.first, values, len(self.span))
        self.batch.transfers = transfers


def shared_by_warpgroup(*values: Any) -> list[int]:
    if any(np.ndim(value) and (value != value[0]).any() for value in values):
        raise ValueError("All the threads of a warpgroup must give this the same numbers.")
    return [uniform(value) for value in values]


def wgmma(
    batch: "Batch", acc: View, n: Any, smem: View, a_row: Any, b_row: Any, k: Any, accumulate: Any
) -> None:
    n, a_row, b_row, k, add = shared_by_warpgroup(n, a_row, b_row, k, cast(BOOL, accumulate))
    if n not in range(8, 257, 8) or k not in range(0, ROW, DEPTH):
        raise ValueError(
            "A wgmma's `n` is a multiple of 8 up to 256, and its `k` is 0, 16, 32 or 48, but got "
            f"{n} and {k}."
        )
    registers = Registers(batch, acc, [FLOAT32], n // 2)
    tiles = [Tile(batch, smem, a_row, 64, "load"), Tile(batch, smem, b_row, n, "load")]
    time = batch.launch.synchronized(batch.instruction, "wgmma", batch.ids)
    a, b = (cast(FLOAT64, tile.read("wgmma", time, slice(k, k + DEPTH))) for tile in tiles)
    registers.accumulate(a @ b.T, bool(add), time)


def wgmma_transposed(
    batch: "Batch", acc: View, a: View, smem: View, b_row: Any, accumulate: Any
) -> None:
    halves = b_row if isinstance(b_row, tuple) else (b_row,)
    *rows, add = shared_by_warpgroup(*halves, cast(BOOL, accumulate))
    if isinstance(b_row, tuple) and (len(rows) != 2 or rows[0] >= rows[1]):
        raise ValueError(f"`b_row` must be a row, or two rows in rising order, but got {rows}.")
    tiles = [Tile(batch, smem, row, DEPTH, "load") for row in rows]
    left = Registers(batch, a, [smem.array.dtype], 8)
    registers = Registers(batch, acc, [FLOAT32], len(tiles) * ROW // 2)
    time = batch.launch.synchronized(batch.instruction, "wgmma", batch.ids)
    right = np.hstack([cast(FLOAT64, tile.read("wgmma", time)) for tile in tiles])
    registers.accumulate(left.hand_over(time, writes=False, reads=True) @ right, bool(add), time)


def wgmma_fence(batch: "Batch", acc: View) -> None:
    require(acc, "local", [FLOAT32])
    batch.launch.synchronized(batch.instruction, "fence", batch.ids)
    transfers_of(batch).fence_registers(batch.ids)


def wgmma_wait(batch: "Batch", acc: View, pending: Any) -> None:
    require(acc, "local", [FLOAT32])
    wait_for("wgmma", batch, *shared_by_warpgroup(pending))


def set_registers(batch: "Batch", count: Any) -> None:
    if shared_by_warpgroup(count)[0] not in REGISTER_COUNTS:
        raise ValueError(f"A register budget is a multiple of 8 from 24 to 256, but got {count}.")


def by_warpgroup(run: Callable) -> Op:
    """Return an instruction that runs once for each warpgroup, when all its threads are there."""

    def apart(batch: "Batch", _: None, *operands: Any) -> None:
        uniform(batch.ids // WARPGROUP)
        if batch.count != WARPGROUP:
            raise TypeError("All the threads of a warpgroup must give this the same arrays.")
        run(batch, *operands)

    then = Op(apart, effect=True, writes=True)
    return warp_op(mbarriers.gather_warpgroup, then=then)


def signal(run: Callable) -> Op:
    return Op(run, effect=True, writes=True)


HOPPER_OPS = {
    "init_barrier": signal(mbarriers.init_barrier),
    "arrive": signal(mbarriers.arrive),
    "expect_bytes": signal(mbarriers.arrive),
    "wait": warp_op(mbarriers.wait),
    "named_arrive": signal(mbarriers.named_arrive),
    "named_sync": warp_op(mbarriers.named_sync),
    "tma_load": signal(tma_load),
    "tma_store": signal(tma_store),
    "commit_stores": signal(commit_stores),
    "wait_for_stores": signal(wait_for_stores),
    "fence_proxy": signal(fence_proxy),
    "wgmma_fence": by_warpgroup(wgmma_fence),
    "wgmma": by_warpgroup(wgmma),
    "wgmma_transposed": by_warpgroup(wgmma_transposed),
    "wgmma_commit": by_warpgroup(functools.partial(commit, "wgmma")),
    "wgmma_wait": by_warpgroup(wgmma_wait),
    "lower_registers": by_warpgroup(set_registers),
    "raise_registers": by_warpgroup(set_registers),
}
