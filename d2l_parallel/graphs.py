"""`graphed`: a function replayed as a CUDA graph, captured again whenever it has to be."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from .arguments import require_callable
from .capture import capture
from .devices import capture_lock
from .modes import Modes
from .sources import named_by
from .streams import borrow_stream, return_stream, tensors_in

MOST_GRAPHS = 32  # for each function; the one that was used longest ago goes first
WARM_UPS = 2


def graphed(fn: Callable) -> Callable:
    """Return `fn` as a function that launches all its GPU work at once, as a CUDA graph.

    It follows the values of the tensors in its arguments, and in-place updates to weights.
    It captures again for a new shape, type, stream, non-tensor argument, grad or autocast
    mode, or a change in a module's `training`. **A replay runs no Python, so everything else
    is frozen**, and each capture calls `fn` three times. Results are the caller's to keep,
    and have no gradients. With no GPU tensor among the arguments, it simply calls `fn`.

    >>> fast = dp.graphed(lambda x: x @ x + 1)
    >>> fast(torch.ones(1, 1, device=dp.try_gpu())).item()
    2.0
    """
    require_callable("fn", fn)
    name = f"graphed({getattr(fn, '__name__', type(fn).__name__)})"
    replays: OrderedDict[Hashable, Replay] = OrderedDict()

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, layout = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not any(t.is_cuda for t in tensors) or torch.cuda.is_current_stream_capturing():
            return fn(*args, **kwargs)
        check_inputs(name, tensors)
        # A graph has one set of buffers. Calls on one stream take turns; other streams may not.
        stream = torch.cuda.current_stream(tensors[0].device)
        key = (stream, Modes.current(), layout, signature(name, leaves))
        with capture_lock:
            replay = replays.pop(key, None)
            if replay is None or replay.state != state_of(replay.modules):
                replay = Replay(name, fn, (args, kwargs), stream)
            replays[key] = replay
            if len(replays) > MOST_GRAPHS:
                replays.popitem(last=False)
            return replay(tensors)

    return call


def check_inputs(name: str, tensors: list[torch.Tensor]) -> None:
    first = next(t.device for t in tensors if t.is_cuda)
    for t in tensors:
        if t.device != first:
            raise ValueError(
                f"{name} got tensors on {first} and on {t.device}, and a replay would miss new "
                f"values on the second. Move that one first: x = x.to('{first}')"
            )
        if t.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} got an input that requires grad, and a replay would drop its gradient. "
                "Call it under torch.no_grad(), or pass x.detach()."
            )


def signature(name: str, leaves: list[Any]) -> tuple[Hashable, ...]:
    """Return what must be the same about the arguments for a graph to serve again."""
    parts: list[Any] = []
    first_seen: dict[int, int] = {}  # f(x, x) is not f(x, y) if f writes to one of them
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            parts.append(
                (leaf.shape, leaf.stride(), leaf.dtype, first_seen.setdefault(id(leaf), i))
            )
        elif isinstance(leaf, float | slice):
            parts.append(repr(leaf))  # -0.0 equals 0.0, and NaN equals nothing
        elif is_constant(leaf) or callable(leaf):
            parts.append((type(leaf), leaf))
        else:
            raise TypeError(
                f"{name} cannot tell when an argument of type {type(leaf).__name__} has changed. "
                "Pass the tensors and numbers in it, on their own or in a tuple, list or dict."
            )
    return tuple(parts)


def is_constant(value: Any) -> bool:
    """Whether a value holds no tensor and is hashed by its contents, as immutable ones are."""
    if value is None or value is ... or isinstance(value, torch.dtype | torch.memory_format):
        return True
    by_contents = type(value).__hash__ not in (None, object.__hash__)
    return by_contents and not tensors_in([value, getattr(value, "__dict__", None)])


def state_of(modules: list[nn.Module]) -> list[Any]:
    """Return what a graph froze of its modules: their mode, and where their weights live."""
    state: list[Any] = [m.training for m in modules]
    return state + [t.data_ptr() for t in weights_of(modules)]


def weights_of(modules: list[nn.Module]) -> list[torch.Tensor]:
    groups = (group for m in modules for group in (m._parameters, m._buffers) if group)
    return [t for group in groups for t in group.values() if t is not None]


@contextlib.contextmanager
def modules_called() -> Iterator[list[Any]]:
    """Yield a list that collects the modules which this thread calls."""
    called: list[Any] = []
    thread = threading.get_ident()

    def note(module: nn.Module, _: Any) -> None:
        if threading.get_ident() == thread:
            called.append(module)

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield called


def reached_by(fn: Callable) -> list[Any]:
    """Return the objects that a function reaches directly, other than by its arguments."""
    if isinstance(fn, functools.partial):
        return reached_by(fn.func) + pytree.tree_leaves((fn.args, fn.keywords))
    plain = getattr(fn, "__func__", fn)
    named = list(named_by(plain).values()) if inspect.isfunction(plain) else []
    return [fn, getattr(fn, "__self__", None), *pytree.tree_leaves(named)]


def refuse_backward(_: torch.Tensor) -> None:
    raise RuntimeError(
        "This result came from dp.graphed, and a replay drops gradients. Call the plain "
        "function to train, or capture the whole training step with torch.cuda.graph."
    )


class Replay:
    """One captured graph, with the buffers that it reads and writes."""

    def __init__(self, name: str, fn: Callable, arguments: Any, stream: torch.cuda.Stream) -> None:
        self.name = name
        given = tensors_in(arguments)
        with torch.inference_mode(False):  # inference tensors do not count their writes
            copies = {id(t): t.detach().clone() for t in given}
        self.inputs = [copies[id(t)] for t in given]

        def call() -> Any:
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: copies[id(t)], arguments)
            with Modes.current().applied():
                return fn(*args, **kwargs)

        with modules_called() as called:
            for _ in range(WARM_UPS):
                call()
        reached = called + reached_by(fn) + pytree.tree_leaves(arguments)
        roots = {value for value in reached if isinstance(value, nn.Module)}
        self.modules = list({module for root in roots for module in root.modules()})

        # cuBLAS keeps scratch memory for each stream, and a graph remembers its address:
        # graphs captured on one stream would corrupt each other's sums when run side by side.
        private = borrow_stream(stream.device, stream.priority)
        versions = [t._version for t in self.inputs]
        try:
            self.graph, result = capture(call, private)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                f"{name} cannot be captured as a CUDA graph: {str(error).splitlines()[0]}\n"
                "A graph cannot wait for the GPU or copy from the CPU. Look for .item(), .cpu(), "
                "print, torch.tensor(...), an `if` on a tensor or a shape that depends on values, "
                "and move it out of the function."
            ) from error
        finally:
            weakref.finalize(self, return_stream, private)
        self.written = [i for i, t in enumerate(self.inputs) if t._version != versions[i]]
        self.outputs = pytree.tree_map(self.checked_output, result)
        self.state = state_of(self.modules)
        # The graph holds addresses, not tensors: keep what it reads from being freed.
        outside = tensors_in(reached_by(fn)) + weights_of(self.modules)
        self.kept = [t.detach() for t in outside]

    def checked_output(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            if value.requires_grad:
                value = value.detach().requires_grad_()
                value.register_hook(refuse_backward)
        elif not is_constant(value):
            raise TypeError(
                f"{self.name} cannot be captured: a replay would not refresh the "
                f"{type(value).__name__} that it returns. Return GPU tensors, on their own or in "
                "a tuple, list or dict."
            )
        return value

    def __call__(self, given: list[torch.Tensor]) -> Any:
        for i in self.written:
            memory = given[i].untyped_storage().data_ptr()
            if any(t is not given[i] and t.untyped_storage().data_ptr() == memory for t in given):
                raise ValueError(
                    f"{self.name} writes to an argument that shares memory with another. "
                    "Pass a .clone() of one of them."
                )
        with torch.no_grad():
            for buffer, tensor in zip(self.inputs, given, strict=True):
                buffer.copy_(tensor)
            self.graph.replay()
            for i in self.written:
                given[i].copy_(self.inputs[i])
        return pytree.tree_map_only(torch.Tensor, torch.clone, self.outputs)
