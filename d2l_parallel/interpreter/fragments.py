"""The interpreter's version of `kernels.tensor_cores`, by the same names."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from .accesses import VERBS, Access, load, select, start_copy, store
from .arithmetic import BOOL, FLOAT32, FLOAT64, HALVES, NAMES, UINT32, cast, reinterpret
from .arrays import View, at_lane, contiguous_strides, subscripted
from .groups import Wait, spread, uniform
from .limits import ALL_LANES, WARP
from .program import Op
from .warps import Meeting, bits_by, meet, warp_op

if TYPE_CHECKING:
    from .scheduler import Batch

SMALLEST_FLOAT32 = 2.0**-126  # of the normal ones
VECTOR_BYTES = 16


def require(view: Any, space: str, kinds: Collection[np.dtype] = tuple(NAMES)) -> None:
    """Refuse an array of another type, or of another space where one is given."""
    if (
        type(view) is not View
        or space not in (view.array.space, "")
        or view.array.dtype not in kinds
    ):
        got = f"`{view.name(0)}`" if type(view) is View else "a number"
        types = " or ".join(sorted((NAMES[kind] for kind in kinds), reverse=True))
        wanted = f"a {space} array" if space else "an array"
        raise TypeError(f"In place of {got}, give {wanted}{f' of {types}' * (len(kinds) < 3)}.")


def require_index(view: View, index: Any) -> None:
    axes = len(view.shape)
    if not isinstance(index, tuple) or len(index) != axes:
        raise TypeError(f"An index must be a tuple of {axes} numbers, one for each axis.")


def fragment(view: Any, kinds: Collection[np.dtype], size: int) -> View:
    """Return the first element of a local array of this size."""
    require(view, "local", kinds)
    layout = tuple(map(uniform, (*view.shape, *view.strides())))
    if layout != (size, view.array.dtype.itemsize):
        raise TypeError(f"`{view.name(0)}` must be a fragment of {size} elements, side by side.")
    return view.indexed((0,))[0]


def vector(
    batch: "Batch", view: View, index: Any, count: int, action: str, wanted: Any = True
) -> View:
    """Return the first of `count` elements that are moved as one, and check their alignment."""
    require_index(view, index)
    array = view.array
    first = select(batch, view, index, action, wanted)
    last = select(batch, view, (*index[:-1], np.int64(index[-1]) + count - 1), action, first.exists)
    first.exists = last.exists
    size = count * array.dtype.itemsize
    if first.exists is False:
        return first
    address = batch.buffers[array.memory].base + first.offset(1)
    gaps = view.strides()[-1] != array.dtype.itemsize
    wrong = (gaps | (array.alignment < size) | (address % size != 0)) & first.exists
    if np.any(wrong):
        lane = int(np.argmax(wrong))
        why = f"that is {at_lane(address, lane) % size} bytes past a multiple of {size}"
        if at_lane(gaps, lane):
            why = "its last axis has gaps"
            first.exists = False
        elif array.alignment < size:
            why = "the array was not made with alignment=16"
        element = first.element(lane)
        what = (
            f"{{}} {VERBS[action]} {size} bytes at {subscripted(array.name, element)}, but {why}."
        )
        place = (action, array.name, element, batch.launch.time + 1)
        batch.report("misaligned", what, batch.culprit(batch.ids[lane], *place))
    return first


def whole_warp(batch: "Batch", name: str, brought: np.ndarray, combine: Callable) -> Wait:
    """Wait for the warp, and give each lane its row of `combine`, which takes (warps, 32, ...)."""

    def finish(batch: "Batch", meeting: Meeting) -> np.ndarray:
        lanes = meeting.lanes
        values, calls = meeting.value
        if lanes.whole_warps and not calls.ndim:
            return combine(values.reshape(-1, WARP, values.shape[1])).reshape(lanes.count, -1)
        warps = np.unique(lanes.ids // WARP, return_inverse=True)[1]
        same_call = bits_by(
            warps << WARP | np.unique(spread(calls, lanes.count), return_inverse=True)[1], lanes.ids
        )
        if len(short := np.flatnonzero(same_call != ALL_LANES)):
            count = int(same_call[short[0]]).bit_count()
            what = f"{{}} calls {name} with only {count} of its warp's {WARP} lanes."
            batch.report("barrier of a warp", what, batch.culprit(lanes.ids[short[0]]))
        table = np.zeros((warps[-1] + 1, WARP, values.shape[1]), values.dtype)
        table[warps, lanes.ids % WARP] = values
        return combine(table)[warps, lanes.ids % WARP]

    return meet(name, ALL_LANES, (brought, np.int64(id(batch.instruction))), finish)


def joined(fragments: np.ndarray, rows: int) -> np.ndarray:
    """Return the matrix that each warp's fragments hold between them."""
    # The axes: warp, a square's row, its pair of columns, squares across, squares down, the pair.
    parts = fragments.reshape(len(fragments), 8, 4, -1, rows // 8, 2)
    return parts.transpose(0, 4, 1, 3, 2, 5).reshape(len(fragments), rows, -1)


def dealt(squares: np.ndarray) -> np.ndarray:
    """Return each lane's fragment of each warp's 8 × 8 squares."""
    pairs = squares.reshape(len(squares), -1, WARP, 2)
    return pairs.transpose(0, 2, 1, 3).reshape(len(squares), WARP, -1)


def multiplied(held: np.ndarray) -> np.ndarray:
    c, a, b = np.split(held, [4, 12], axis=2)
    return dealt(joined(c, 16) + joined(a, 16) @ joined(b, 8).transpose(0, 2, 1))


def start_mma(batch: "Batch", c: View, a: View, b: View) -> Wait:
    require(b, "local", HALVES)
    half = b.array.dtype
    in_words = type(a) is View and a.array.dtype == UINT32
    operands = [(c, FLOAT32, 4), (a, UINT32, 4) if in_words else (a, half, 8), (b, half, 4)]
    held = [load(batch, fragment(view, [kind], size), size) for view, kind, size in operands]
    if in_words:
        halves = np.ascontiguousarray(held[1]).view(np.uint16)
        held[1] = reinterpret(halves, half)
    batch.launch.synchronized(batch.instruction, "mma", batch.ids)
    return whole_warp(batch, "mma", np.hstack([cast(FLOAT64, x) for x in held]), multiplied)


def fill_fragment(batch: "Batch", values: np.ndarray, view: View, *_: Any) -> None:
    store(batch, view.indexed((0,))[0], values, values.shape[1])


def start_ldmatrix(transposed: bool, batch: "Batch", held: View, tile: View, index: Any) -> Wait:
    require(tile, "shared", HALVES)
    fragment(held, [tile.array.dtype], 8)
    rows = load(batch, vector(batch, tile, index, 8, "load"), 8)

    def deal(rows: np.ndarray) -> np.ndarray:
        squares = rows.reshape(-1, 4, 8, 8)
        return dealt(squares.swapaxes(2, 3) if transposed else squares)

    return whole_warp(batch, "ldmatrix", rows, deal)


def move_vector(
    batch: "Batch", target: View, index: Any, source: View, at: Any, wanted: Any = True
) -> Access:
    require(source, "")
    require(target, "", [source.array.dtype])
    count = VECTOR_BYTES // source.array.dtype.itemsize
    values = load(batch, vector(batch, source, at, count, "load", wanted), count)
    return store(batch, vector(batch, target, index, count, "store"), values, count)


class Copies:
    """A batch's asynchronous copies that have not been waited for."""

    def __init__(self, batch: "Batch") -> None:
        self.committed = np.zeros(len(batch.running), np.int64)  # groups, for each thread
        self.pending: list[tuple[Access, np.ndarray, np.ndarray]] = []  # with positions and groups


def copies_of(batch: "Batch") -> Copies:
    batch.copies = batch.copies or Copies(batch)
    return batch.copies


def start_copy_async(
    batch: "Batch", tile: View, index: Any, source: View, at: Any, inside: Any
) -> None:
    require(tile, "shared")
    require(source, "global")
    wanted = cast(BOOL, inside)
    access = move_vector(batch, tile, index, source, at, bool(wanted.all()) or wanted)
    start_copy(access)
    batch.launch.synchronized(batch.instruction, "copy_async", batch.ids)
    copies = copies_of(batch)
    groups = copies.committed[access.who - batch.first]
    copies.pending.append((access, np.arange(len(groups)), groups))


def commit(batch: "Batch") -> None:
    copies_of(batch).committed[batch.ids - batch.first] += 1


def wait(batch: "Batch", pending: Any) -> None:
    copies, launch = copies_of(batch), batch.launch
    due = np.zeros_like(copies.committed)  # the first group that each thread does not wait for
    due[batch.ids - batch.first] = copies.committed[batch.ids - batch.first] - pending
    flying = np.zeros(len(due), bool)
    started, copies.pending = copies.pending, []
    for access, positions, groups in started:
        landed = groups < due[access.who[positions] - batch.first]
        if landed.any():
            # The data may have landed at any time until now, so it counts as stored now too.
            access.buffer.in_flight[access.at[positions[landed]]] = 0  # type: ignore[index]
            access.time = launch.event(access.instruction, "store", access.array)
            access.record(access.buffer.stores, positions[landed])
        if not landed.all():
            copies.pending.append((access, positions[~landed], groups[~landed]))
            flying[access.who[positions[~landed]] - batch.first] = True
    launch.synchronized(batch.instruction, "wait", batch.ids, flying[batch.ids - batch.first])


def store_two(batch: "Batch", view: View, index: Any, first: Any, second: Any) -> None:
    require(view, "", HALVES)
    pair = np.stack([spread(cast(FLOAT32, x), batch.count) for x in (first, second)], 1)
    store(batch, vector(batch, view, index, 2, "store"), pair, 2)


def power_of_two(x: Any) -> Any:
    power = np.exp2(cast(FLOAT64, cast(FLOAT32, x)))
    return np.float32(np.where(power < SMALLEST_FLOAT32, 0, power)[()])


def reshaped(batch: "Batch", memory: View, rows: Any, cols: Any) -> View:
    shape, array = (uniform(rows), uniform(cols)), memory.array
    if shape[0] * shape[1] > uniform(memory.shape[0]):
        needed = shape[0] * shape[1] * array.dtype.itemsize
        raise ValueError(f"A launch needs {needed} shared bytes for this.")
    start = uniform(memory.offset(1))
    strides = contiguous_strides(shape, array.dtype)
    matrix = dataclasses.replace(array, shape=shape, strides=strides, start=start)
    return batch.launch.reshaped.setdefault((array, shape, start), matrix).view()


FILL_FRAGMENT = Op(fill_fragment, effect=True, writes=True)
TENSOR_CORE_OPS = {
    "mma": warp_op(start_mma, then=FILL_FRAGMENT),
    "ldmatrix": warp_op(functools.partial(start_ldmatrix, False), then=FILL_FRAGMENT),
    "ldmatrix_transposed": warp_op(functools.partial(start_ldmatrix, True), then=FILL_FRAGMENT),
    "copy": Op(move_vector, effect=True, writes=True),
    "copy_async": Op(start_copy_async, effect=True, writes=True),
    "commit_copies": Op(commit, effect=True),
    "wait_for_copies": Op(wait, effect=True),
    "store_pair": Op(store_two, effect=True, writes=True),
    "exp2": Op(power_of_two),
    "with_shape": Op(reshaped, effect=True),
}
