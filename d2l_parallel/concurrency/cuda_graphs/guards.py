"""The check, before each replay, that the state which a graph froze still holds.

Serving threads take turns at it, and a ResNet-50 has thousands of dicts and values. So each step is
one loop in C over many objects, and the common case touches as few of them as it can.
"""

import ctypes
import gc
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from ..._support.containers import Attributes, Container, Items, Namespace
from ..._support.snapshots import form_of, scalar_token
from ..watchers import address_of
from .states import State, host_contents, settings

# Up to Python 3.12, each dict has a version that changes with its contents (PEP 509).
HAS_VERSIONS = sys.implementation.name == "cpython" and sys.version_info < (3, 13)
VERSION_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)  # it follows the length


class Guard:
    """A quick test that a state still holds. When it fails, a new State has the last word."""

    def __init__(self, state: State, used: list[int]) -> None:
        """`used` has the positions of the tensors whose addresses are in the graph."""
        self.state = state
        tensors = [state.tensors[i] for i in used if state.addresses[i] is not None]
        self.tensors = TensorCheck(tensors)
        versioned = list(filter(is_versioned, state.containers))
        others = [container for container in state.containers if not is_versioned(container)]
        self.versioned = ValueCheck(versioned, tensors)
        self.others = ValueCheck(others, tensors)
        self.read_versions = version_reader([container.target for container in versioned])
        self.checked_versions: bytes | None = None

    def holds_but_for_forms(self) -> bool:
        """Test all but `tensors.forms_hold`, which is the slowest part, and seldom fails."""
        return (
            settings() == self.state.settings
            and self.dicts_hold()
            and self.others.holds()
            and self.tensors.addresses_hold()
            and list(map(host_contents, self.state.on_host)) == self.state.contents
        )

    def dicts_hold(self) -> bool:
        versions = self.read_versions()
        if versions != self.checked_versions:
            if not self.versioned.holds():
                return False
            self.checked_versions = versions
        return True


def is_versioned(container: Container) -> bool:
    """Whether a container is a dict whose version is worth reading."""
    if not (HAS_VERSIONS and isinstance(container.target, dict)):
        return False
    if isinstance(container.target, OrderedDict) and container.saved:
        return False  # reordering it leaves its version alone
    is_filtered = isinstance(container, Namespace) and container.wanted is not None
    # Of any other object that we follow only in part, the rest is likely to change.
    return not is_filtered or isinstance(container.owner, torch.nn.Module)  # type: ignore[attr-defined]


def version_reader(dicts: list[dict]) -> Callable[[], bytes]:
    """Return a function that reads the versions of these dicts, which the caller keeps alive.

    Python has no function for that. Reading them in place also leaves the dicts' reference counts
    alone, and writing those from several cores is what makes a full check slow.
    """
    if not dicts:
        return bytes
    addresses = np.array([id(target) + VERSION_OFFSET for target in dicts], dtype=np.int64)
    first = int(addresses.min())
    positions = (addresses - first) // 8
    words = (ctypes.c_uint64 * (int(positions.max()) + 1)).from_address(first)
    memory = np.frombuffer(memoryview(words), np.uint64)
    return lambda: memory[positions].tobytes()


class TensorCheck:
    """Whether some tensors still have their addresses, shapes, strides and types."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        self.packed = tuple(tensors)  # unpacking a list would write every reference count
        self.addresses = list(map(address_of, tensors))
        self.positions = list(range(len(tensors)))
        self.forms = list(map(form_of, tensors))
        self.quick_check = compiled_check(tensors)

    def addresses_hold(self) -> bool:
        if quick := getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", None):
            return quick(self.tensors, self.addresses, self.positions)
        return list(map(address_of, self.tensors)) == self.addresses

    def forms_hold(self) -> bool:
        if self.quick_check(*self.packed):
            return True
        if list(map(form_of, self.tensors)) != self.forms:
            return False
        self.quick_check = compiled_check(self.tensors)  # it had failed on a mode of this thread
        return True


def compiled_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Return torch.compile's test of the tensors' forms, which is private, or one that fails."""
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return lambda *_: False


class ValueCheck:
    """Whether some containers hold the objects that they hold now, or equivalent ones."""

    def __init__(self, containers: list[Container], used: list[torch.Tensor]) -> None:
        self.used = set(map(id, used))
        self.empty: list[Any] = []
        self.sized: list[Any] = []
        self.whole: list[Any] = []
        self.keyed: list[Any] = []
        self.getters: list[Callable[[], Any]] = []
        for container in containers:
            self.add(container)
        self.sizes = list(map(len, self.sized))
        self.held = self.read()

    def add(self, container: Container) -> None:
        getters = container.getters()
        if getters is None and not container.saved:
            self.empty.append(container.target)
            return
        if not isinstance(container, Attributes):
            self.sized.append(container.target)
        if getters is not None:
            self.getters += getters
        elif isinstance(container, Namespace):
            # From Python 3.13 on, an object may hold the values that its dict shows.
            self.whole += [container.target, container.owner]
        else:
            self.whole.append(container.target)
            if isinstance(container, Items):
                self.keyed.append(container.target)

    def read(self) -> list[Any]:
        values = gc.get_referents(*self.whole)
        values += chain.from_iterable(self.keyed)
        try:
            values += map(operator.call, self.getters)
        except ValueError:  # a closure's cell is empty, so this guard can never hold
            values.append(object())
        return values

    def holds(self) -> bool:
        if any(self.empty) or list(map(len, self.sized)) != self.sizes:
            return False
        now = self.read()
        if len(now) != len(self.held):
            return False
        # Each training step makes new gradients, and a scheduler may set an equal learning rate.
        changed = compress(range(len(now)), map(operator.is_not, self.held, now))
        return all(self.is_equivalent(self.held[i], now[i]) for i in changed)

    def is_equivalent(self, old: Any, new: Any) -> bool:
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            return id(old) not in self.used and form_of(old) == form_of(new)
        token = scalar_token(old)
        return token is not None and token == scalar_token(new)
