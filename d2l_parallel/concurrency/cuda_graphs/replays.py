"""A captured call: its graph, its buffers, and the effects that each replay must repeat."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..._support.containers import MISSING
from ..._support.snapshots import is_plain
from ..watchers import report, unwatched
from .calls import Call, Outcome, deliver, without_history
from .capture import Pool
from .guards import Guard
from .observations import Observation
from .states import State

Storages = set[torch.UntypedStorage]
# Makes one leaf of an outcome, from the call's inputs, the copies of the outputs, and the state.
Maker = Callable[[list[torch.Tensor], list[torch.Tensor], State], Any]


def used_tensors(state: State, seen: Observation, outcome: Outcome, after: State) -> list[int]:
    """Return the positions of the state's tensors whose addresses a graph of this call would hold.

    Compiled code can read a tensor unseen, so any counts but those known to be overwritten or
    ignored: one that the call replaced, or a gradient, that no operator touched.
    """
    passed_on = set(map(id, outcome.leaves))

    def is_used(tensor: torch.Tensor, storage: Any) -> bool:
        if storage is None or storage in seen.touched or id(tensor) in passed_on:
            return True
        is_gradient = state.path_of(tensor).endswith(".grad")
        return not is_gradient and (seen.foreign or id(tensor) in after.index)

    pairs = zip(state.tensors, state.storages, strict=True)
    return [i for i, pair in enumerate(pairs) if is_used(*pair)]


@contextmanager
def counting_writes(tensors: list[torch.Tensor]) -> Iterator[list[int]]:
    """Yield a list that gets how far each tensor's version went up, and put the versions back."""
    tracked = tuple(t for t in tensors if not t.is_inference())
    before = {id(t): t._version for t in tracked}
    counts: list[int] = []
    preserve = getattr(torch.autograd.grad_mode, "_unsafe_preserve_version_counter", nullcontext)
    with preserve(tracked):
        yield counts
        counts += [t._version - before[id(t)] if id(t) in before else 0 for t in tensors]


def buffers_for(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return copies with the same strides, so that the function takes the same path on them."""
    with torch.inference_mode(False):  # so that they can be written in any mode
        made = {id(t): t.new_empty_strided(t.shape, t.stride()) for t in inputs}
    for tensor in inputs:
        copy(made[id(tensor)], tensor)
    return [made[id(t)] for t in inputs]


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between tensors of equal strides, even expanded ones."""
    strides = target.stride()
    if 0 in strides:
        shape = [
            n if stride else min(n, 1) for n, stride in zip(target.shape, strides, strict=True)
        ]
        target = target.as_strided(shape, strides)
        source = source.as_strided(shape, strides)
    target.copy_(source)


class Replay:
    """One captured graph. Making it changes nothing, whether or not the capture succeeds.

    Args:
        call: The call to capture.
        state: The Python state at this moment.
        pool: Where to capture it.
        lasting: The storages that both of the last two calls used.
        foreign: Whether code that we cannot watch takes part.
    """

    def __init__(
        self, call: Call, state: State, pool: Pool, lasting: Storages, foreign: bool
    ) -> None:
        assert call.device is not None
        self.buffers = buffers_for(call.inputs)
        seen = Observation(call.device, capturing=True)
        seen.foreign = foreign

        def run() -> Any:
            with seen.observing():
                return call.run(self.buffers)

        try:
            with counting_writes([*self.buffers, *state.tensors]) as writes:
                self.graph, result = pool.capture(run)
            outcome = Outcome(result, state)
            self.used = used_tensors(state, seen, outcome, State(state.roots))
        finally:
            state.restore()

        self.arguments = {buffer.untyped_storage(): i for i, buffer in enumerate(self.buffers)}
        reached = {storage for storage in state.storages if storage is not None}
        self.outside = (lasting | reached) & {*seen.touched, *storages_of(outcome.leaves)}
        inside = {*seen.touched, *storages_of(outcome.leaves)} - self.outside - {*self.arguments}
        if not self.graph.owns(inside):
            raise RuntimeError(
                "each call uses a tensor that the last one did not, and a replay would use the "
                "same one for ever. Pass it as an argument, or update it in place: x.copy_(new)"
            )
        held = (state.storages[i] for i in self.used)
        self.graph.keep(self.outside | {storage for storage in held if storage is not None})

        changed = {*self.arguments} if foreign else set()
        changed |= {*seen.written, *seen.lent}
        self.written_inputs = [i for storage, i in self.arguments.items() if storage in changed]
        self.written_outside = self.outside & changed
        # A position for each write, among the inputs followed by the state's tensors.
        self.writes = [i for i, count in enumerate(writes) for _ in range(count)]

        self.layout = outcome.layout
        self.outputs: list[torch.Tensor] = []  # which the next replay overwrites
        self.makers = self.makers_for(outcome)
        self.has_subclasses = not all(map(is_plain, self.outputs))
        self.is_bare = isinstance(result, torch.Tensor) and not outcome.stores
        self.has_effects = bool(self.written_inputs or self.written_outside or outcome.stores)
        self.has_effects |= foreign or bool(self.writes)
        self.guard = Guard(state, self.used)

    def makers_for(self, outcome: Outcome) -> list[Maker]:
        """Return how to make each leaf again, so that it shares memory as it does now."""
        distinct = {id(leaf): leaf for leaf in outcome.leaves}
        sharers = Counter(storages_of(list(distinct.values())))
        bases: dict[tuple, int] = {}
        makers = {
            key: self.maker_for(leaf, outcome, sharers, bases) for key, leaf in distinct.items()
        }
        return [makers[id(leaf)] for leaf in outcome.leaves]

    def maker_for(self, leaf: Any, outcome: Outcome, sharers: Counter, bases: dict) -> Maker:
        if outcome.is_old(leaf):
            position = outcome.before.index[id(leaf)]
            return lambda inputs, copies, state: state.objects[position]
        if not isinstance(leaf, torch.Tensor):
            return lambda inputs, copies, state: leaf
        if leaf.requires_grad:
            return self.copy_of(without_history(leaf))
        if not is_plain(leaf) or leaf.is_conj():
            return self.copy_of(leaf)
        storage = leaf.untyped_storage()
        if storage in self.outside:
            return lambda inputs, copies, state: leaf
        if (i := self.arguments.get(storage)) is not None and leaf.dtype == self.buffers[i].dtype:
            if leaf is self.buffers[i]:
                return lambda inputs, copies, state: inputs[i]
            return lambda inputs, copies, state: view_like(leaf, inputs[i])
        if sharers[storage] == 1:
            return self.copy_of(leaf)
        base = bases.setdefault((storage, leaf.dtype), len(self.outputs))
        if base == len(self.outputs):
            self.outputs.append(leaf.as_strided([storage.nbytes() // leaf.itemsize], [1], 0))
        return lambda inputs, copies, state: view_like(leaf, copies[base])

    def copy_of(self, output: torch.Tensor) -> Maker:
        position = len(self.outputs)
        self.outputs.append(output)
        return lambda inputs, copies, state: copies[position]

    def is_aliased(self, inputs: list[torch.Tensor]) -> bool:
        """Whether a write could reach an input by another name, which its buffer would miss."""
        if not (self.written_inputs or self.written_outside):
            return False
        storages = [tensor.untyped_storage() for tensor in inputs]
        for i in self.written_inputs:
            if storages[i] in self.outside:
                return True
            for other, storage in zip(inputs, storages, strict=True):
                if storage is storages[i] and other is not inputs[i] and overlap(other, inputs[i]):
                    return True
        return not self.written_outside.isdisjoint(storages)

    def if_valid(self, call: Call) -> Any:
        """Return the result of a replay, or MISSING if the guard fails."""
        guard = self.guard
        if not guard.holds_but_for_forms():
            return MISSING
        if self.has_effects or self.graph.draws:
            return self(call, guard.state) if guard.tensors.forms_hold() else MISSING
        # A needless replay would do no harm, so the GPU starts while we finish checking.
        result = self(call, guard.state)
        return result if guard.tensors.forms_hold() else MISSING

    def __call__(self, call: Call, state: State) -> Any:
        inputs = call.inputs
        if self.is_aliased(inputs):
            return call.run()
        with self.graph.turn(), nullcontext() if self.has_subclasses else unwatched():
            for buffer, tensor in zip(self.buffers, inputs, strict=True):
                copy(buffer, tensor)
            self.graph.replay()
            if self.written_inputs:
                with torch.inference_mode():  # versions are raised below, where eager code would
                    for i in self.written_inputs:
                        copy(inputs[i].data, self.buffers[i])
            copies = [output.clone() for output in self.outputs]
            report(inputs + copies)
        if self.writes:
            tensors = [*inputs, *state.tensors]
            increment_version([tensors[i] for i in self.writes])
        leaves = [make(inputs, copies, state) for make in self.makers]
        return leaves[0] if self.is_bare else deliver(leaves, self.layout, state)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two views of one storage may share a byte. The rows of a matrix do not."""
    (a_start, a_end), (b_start, b_end) = span_of(a), span_of(b)
    return a_start < b_end and b_start < a_end


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Return where in its storage a tensor's bytes begin and end."""
    first = int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = first + sum((size - 1) * stride for size, stride in steps)
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def storages_of(leaves: list[Any]) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if is_plain(tensor)]


def view_like(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """Return the same view of `base`, as `view` is of a tensor that begins its storage."""
    return base.as_strided(view.shape, view.stride(), base.storage_offset() + view.storage_offset())
