"""A stream for each thread."""

import threading
import weakref
from contextlib import ExitStack
from typing import Any, Self

import torch

from ..devices import chosen_device
from .streams import borrow_stream, return_stream, storages_used_on, successors
from .watchers import Watcher, operands

bound = threading.local()


class StreamRecorder(Watcher):
    """Calls `record_stream` on every tensor that a block uses.

    The allocator only knows the stream that a tensor was made on. Without this, it could give the
    memory of a tensor that the block drops to another thread, while `stream` is still reading it.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        super().__init__()
        self.stream = stream
        self.device = stream.device
        self.seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        for tensor in operands((*args, *kwargs.values(), result)):
            self.address_taken(tensor)
        return result

    def address_taken(self, tensor: torch.Tensor) -> None:
        if tensor.device != self.device or (storage := tensor.untyped_storage()) in self.seen:
            return
        if not torch.cuda.is_current_stream_capturing():  # a graph has memory of its own
            self.seen.add(storage)
            tensor.record_stream(self.stream)

    def hand_over(self, outer: torch.cuda.Stream) -> None:
        """Make the tensors that outlive the block as safe to use and drop on the outer stream."""
        if not torch.cuda.is_current_stream_capturing():
            storages_used_on(outer, list(self.seen))
            successors[self.stream] = outer


def current_context() -> "ThreadContext | None":
    """Return the innermost ThreadContext of this thread, or None."""
    return getattr(bound, "context", None)


class ThreadContext:
    """Bind a stream of its own to the calling thread, for the length of a `with` block.

    On entry the stream waits for what the thread had queued, and on exit the outer stream waits
    for it. The host never waits. Tensors may cross both ways and be dropped at any time, with no
    need of `record_stream`. On a CPU, `.stream` is None and the block simply runs.

    Args:
        priority: "normal", or "high" to have its kernels started before those of other streams.
        device: The stream's GPU. By default the current one, or the CPU if there is none.

    >>> with dp.ThreadContext(priority="high") as ctx:
    ...     dp.current_context() is ctx
    True
    """

    def __init__(
        self, priority: str = "normal", device: str | int | torch.device | None = None
    ) -> None:
        if priority not in ("normal", "high"):
            raise ValueError(f'`priority` must be "normal" or "high", but got {priority!r}.')
        self.priority = priority
        self.device = chosen_device(device)
        self.stream: torch.cuda.Stream | None = None
        if self.device.type == "cuda":
            _, highest = torch.cuda.Stream.priority_range()  # type: ignore[call-arg]
            self.stream = borrow_stream(self.device, highest if priority == "high" else 0)
            weakref.finalize(self, return_stream, self.stream)
        self._owner = threading.RLock()
        self._exits: list[ExitStack] = []

    def __repr__(self) -> str:
        return f"ThreadContext(priority={self.priority!r}, device='{self.device}')"

    def __enter__(self) -> Self:
        if not self._owner.acquire(blocking=False):
            raise RuntimeError("This ThreadContext is in use by another thread. Give each its own.")
        with ExitStack() as undo:
            undo.callback(self._owner.release)
            undo.callback(setattr, bound, "context", current_context())
            bound.context = self
            if self.stream is not None:
                outer = torch.cuda.current_stream(self.device)
                recorder = StreamRecorder(self.stream)
                self.stream.wait_stream(outer)
                undo.callback(recorder.hand_over, outer)
                undo.callback(outer.wait_stream, self.stream)
                undo.enter_context(torch.cuda.stream(self.stream))
                undo.enter_context(recorder.watching())
            self._exits.append(undo.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()
