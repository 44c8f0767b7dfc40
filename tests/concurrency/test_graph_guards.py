"""`graphed` against the plain function, over whole sequences of calls.

Each program is a function of the device. It returns the function to wrap, one that lists the
tensors which that may change, and one to call before each call, with the call's number.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from cells import run_as_cell
from torch import nn
from torch.testing import assert_close

import d2l_parallel as dp
from d2l_parallel._support import snapshots
from d2l_parallel.concurrency.cuda_graphs import guards, states
from d2l_parallel.concurrency.cuda_graphs.graphed import MOST_SIGNATURES

CALLS = 24
TURN = 12  # the call before which most programs change something
FOLLOWED, REFUSED = {}, {}


def followed(program):
    FOLLOWED[program.__name__] = program
    return program


def refused(says):
    return lambda program: REFUSED.setdefault(program.__name__, (program, says))


def at_the_turn(change):
    return lambda call: change() if call == TURN else None


def nothing(*_):
    return []


def network(device):
    return nn.Sequential(nn.Linear(4, 6, False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)).to(
        device
    )


def tensors_of(model, optimizer=None):
    def tensors():
        states = optimizer.state.values() if optimizer else []
        kept = [value for state in states for value in state.values()]
        return [*model.state_dict().values(), *(p.grad for p in model.parameters()), *kept]

    return tensors


def training_step(model, optimizer, **options):
    def step(x):
        optimizer.zero_grad(**options)
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def history(program, wrap, device):
    """Return copies of each call's result and state, the results themselves, and any refusal."""
    torch.manual_seed(0)
    fn, state, before = program(device)
    fn, copies, kept = wrap(fn), [], []

    def copied(value):
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), value)

    for call in range(CALLS):
        before(call)
        x = torch.randn(3 if call == 7 else 8, 4, generator=torch.Generator().manual_seed(call))
        earlier, objects = copied(state()), state()
        try:
            result = fn(x.to(device))
        except RuntimeError as error:
            assert_close(state(), earlier, rtol=0, atol=0)
            assert [t is None for t in state()] == [t is None for t in objects]
            return copies, kept, error
        copies.append(copied([result, state()]))
        kept.append([result, state()])
    return copies, kept, None


@followed
def sgd_with_momentum_and_batch_norm(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return training_step(model, optimizer), tensors_of(model, optimizer), nothing


@followed
def gradients_zeroed_in_place(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return training_step(model, optimizer, set_to_none=False), tensors_of(model), nothing


@followed
def scheduler_that_steps_once(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, TURN, 0.1)
    return training_step(model, optimizer), tensors_of(model), lambda n: n and scheduler.step()


@followed
def optimizer_outside(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def backward(x):
        model(x).square().mean().backward()

    return backward, tensors_of(model), lambda call: (optimizer.step(), optimizer.zero_grad())


@followed
def gradients_accumulated_over_three_calls(device):
    backward, state, step = optimizer_outside(device)
    return backward, state, lambda call: call % 3 or step(call)


@followed
def evaluation_beside_eager_training(device):
    model = network(device)
    step = training_step(model, torch.optim.SGD(model.parameters(), 0.1))

    def train(call):
        model.train()
        step(torch.ones(2, 4, device=device).cumsum(0))
        model.eval()

    return torch.no_grad()(lambda x: model(x)), tensors_of(model), train


@followed
def training_and_evaluation_in_turn(device):
    model = network(device).requires_grad_(False)
    return model, tensors_of(model), lambda call: model.train(call % 2 == 0)


@followed
def running_total_that_is_returned(device):
    total = torch.zeros(4, device=device)
    return lambda x: total.add_(x.sum(0)), lambda: [total], nothing


@followed
def cache_with_a_position(device):
    cache = torch.zeros(CALLS, 4, device=device)
    position = torch.zeros(1, dtype=torch.long, device=device)

    def append(x):
        cache.index_copy_(0, position, x[:1])
        position.add_(1)
        return cache.sum(0), cache[:2]

    return append, lambda: [cache, position], nothing


@followed
def closure(device):
    scale = 2

    def change():
        nonlocal scale
        scale = 2.5

    return lambda x: x.long() * scale, nothing, at_the_turn(change)


@followed
def global_of_a_helper(device):
    scope = run_as_cell("n = 2\ndef helper(x): return x * n\ndef fn(x): return helper(x)", {})
    return scope["fn"], nothing, at_the_turn(lambda: scope.update(n=3))


@followed
def helper_that_is_defined_again(device):
    scope = run_as_cell("def helper(x): return x * 2\ndef fn(x): return helper(x)", {})
    return scope["fn"], nothing, at_the_turn(lambda: run_as_cell("helper = abs", scope))


@followed
def attribute_of_a_python_module(device):
    config = types.ModuleType("my_config")
    config.scale = 2

    def before(call):
        config.unrelated = call
        config.scale = 2 + call // TURN

    return lambda x: x * config.scale, nothing, before


@dataclasses.dataclass(slots=True)
class Slots:
    scale: float


def setting(make, get, change):
    def program(device):
        holder = make()
        return lambda x: x * get(holder), nothing, at_the_turn(lambda: change(holder))

    return program


def set_scale(holder):
    holder.scale = 3.0


def scale_of(holder):
    return holder.scale


def rename(holder):
    holder["b"] = holder.pop("a")


for name, parts in {
    "nested dict": (
        lambda: {"a": [{"b": 2}]},
        lambda c: c["a"][0]["b"],
        lambda c: c["a"][0].update(b=3),
    ),
    "renamed key": (lambda: {"a": 2}, lambda c: c.get("a", 5), rename),
    "empty list": (list, len, lambda c: c.append(0)),
    "set": (lambda: {1}, sum, lambda c: c.add(2)),
    "deque": (lambda: collections.deque([1, 2]), lambda c: c[0], lambda c: c.rotate()),
    "reordered": (
        lambda: collections.OrderedDict(a=1, b=2),
        lambda c: [*c.values()][0],
        lambda c: c.move_to_end("a"),
    ),
    "moved item": (lambda: ([1], [1, 1]), lambda c: len(c[0]), lambda c: c[0].append(c[1].pop())),
    "sign of zero": (
        lambda: [0.0],
        lambda c: np.copysign(1, c[0]),
        lambda c: c.__setitem__(0, -0.0),
    ),
    "namespace": (lambda: argparse.Namespace(scale=2.0), scale_of, set_scale),
    "slots": (lambda: Slots(2.0), scale_of, set_scale),
    "class": (lambda: type("Config", (), {"scale": 2.0}), scale_of, set_scale),
    "shadowed": (lambda: type("Config", (), {"scale": 2.0})(), scale_of, set_scale),
    "array": (lambda: np.ones(2), lambda c: float(c[1]), lambda c: c.fill(3)),
    "cpu tensor": (
        lambda: torch.ones((), dtype=torch.float64),
        lambda c: c,
        lambda c: c.data.add_(1),
    ),
}.items():
    FOLLOWED[name] = setting(*parts)


def change_to_a_model(change, wrap):
    def program(device):
        model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1)).to(device).requires_grad_(False)
        return wrap(model), nothing, at_the_turn(lambda: change(model))

    return program


def calling(inner):
    return lambda x: inner(x) + 1


def calling_what(get):
    return lambda x: get()(x)


def new_weight(model):
    model[0].weight = nn.Parameter(model[0].weight * 2, requires_grad=False)


for name, change in {
    "setting": lambda m: setattr(m[1], "negative_slope", 0.5),
    "hook": lambda m: m[0].register_forward_hook(lambda module, args, y: -y),
    "new weight": new_weight,
    "new data": lambda m: setattr(m[0].weight, "data", m[0].weight * 2),
    "transposed data": lambda m: setattr(m[0].weight, "data", m[0].weight.T),
    "updated weight": lambda m: m[0].weight.mul_(2),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "new layer": lambda m: m.append(nn.Tanh()),
    "new forward": lambda m: setattr(m[1], "forward", torch.sin),
}.items():
    FOLLOWED[name] = change_to_a_model(change, lambda m: m)

for name, wrap in {
    "method": lambda m: m.forward,
    "partial": lambda m: functools.partial(lambda x, model: model(x), model=m),
    "decorated": lambda m: torch.no_grad()(lambda x: m(x)),
    "nested graphed": lambda m: calling(dp.graphed(m)),
    "default": lambda m: lambda x, *, models=(m,): models[0](x),
    "unreachable": lambda m: calling_what(itertools.repeat(m).__next__),
}.items():
    FOLLOWED[name] = change_to_a_model(new_weight, wrap)


@followed
def hook_that_stores_activations(device):
    model, stored = network(device).requires_grad_(False), {}
    model[0].register_forward_hook(lambda module, args, y: stored.update(y=y, x=args[0]))
    return model, lambda: [*stored.values()], nothing


@followed
def list_that_is_emptied_outside(device):
    log = []
    return lambda x: log.extend([x.sum(), "sum"]), lambda: log[:1], lambda call: log.clear()


@followed
def hook_on_a_gradient(device):
    model = network(device)
    step = training_step(model, torch.optim.SGD(model.parameters(), 0.1))
    return step, tensors_of(model), at_the_turn(lambda: model[0].weight.register_hook(torch.neg))


@followed
def layer_that_is_frozen(device):
    model = network(device)
    step = training_step(model, torch.optim.SGD(model.parameters(), 0.1))
    return step, tensors_of(model), at_the_turn(lambda: model[0].requires_grad_(False))


@followed
def trainer_that_counts_outside_the_step(device):
    class Trainer:
        def __init__(self):
            self.steps, self.log, self.scale = 0, [], 2

        def step(self, x):
            self.last = (x * self.scale, x + 1)
            return self.last[0] + 1

        def between(self, call):
            self.steps += 1
            self.log.append(call)
            self.scale = 2 + call // TURN

    trainer = Trainer()
    return trainer.step, lambda: [*getattr(trainer, "last", ())], trainer.between


@followed
def temporary_module(device):
    return lambda x: nn.Softmax(1)(x), nothing, nothing


@followed
def random_numbers(device):
    return lambda x: nn.functional.dropout(x) + torch.rand_like(x), nothing, nothing


@followed
def tf32(device):
    weight = torch.randn(4, 256, device=device), torch.randn(256, 256, device=device)

    def before(call):
        torch.set_float32_matmul_precision("high" if call < TURN else "highest")

    return lambda x: x.repeat(32, 1) @ weight[0] @ weight[1], nothing, before


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("name", FOLLOWED)
def test_it_equals_the_plain_function(graphs, name):
    want, want_kept, _ = history(FOLLOWED[name], lambda fn: fn, graphs.device)
    graphs.capture = graphs.replay = 0
    got, got_kept, error = history(FOLLOWED[name], dp.graphed, graphs.device)
    assert error is None
    strip = functools.partial(torch.utils._pytree.tree_map_only, str, len)
    assert_close(strip(got), strip(want), rtol=1e-4, atol=1e-5)
    assert_close(strip(got_kept), strip(want_kept), rtol=1e-4, atol=1e-5)
    assert graphs.replay >= (4 if "accumulated" in name else 12)
    assert graphs.capture <= 2


@refused(r"param_groups\[0\]\['lr'\]` changes on every call. Make it a GPU tensor")
def scheduler_that_steps_every_call(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def decay(call):
        optimizer.param_groups[0]["lr"] *= 0.9

    return training_step(model, optimizer), tensors_of(model), decay


@refused("capturable=True|cannot wait")
def adam_that_counts_on_the_host(device):
    model = network(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    return training_step(model, optimizer), tensors_of(model, optimizer), nothing


@refused("cannot wait")
def step_that_reads_its_loss(device):
    model = network(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    step = training_step(model, optimizer)
    return lambda x: step(x).item(), tensors_of(model, optimizer), nothing


@refused("`count` changes on every call")
def python_counter(device):
    count = 0

    def fn(x):
        nonlocal count
        count += 1
        return x * (count > 5)

    return fn, nothing, nothing


@refused("`log` changes on every call")
def list_that_grows(device):
    log = []
    return lambda x: log.append(x.sum()), lambda: list(log), nothing


@refused("`counter` changes on every call")
def iterator(device):
    counter = itertools.count()
    return lambda x: x * (next(counter) > 5), nothing, nothing


@refused("changes on every call. It last ran aten.mul")
def number_from_another_library(device):
    random.seed(0)
    return lambda x: x * random.random(), nothing, nothing


@refused("`box.total` is a new tensor on every call. Update it in place")
def state_that_is_replaced(device):
    box = types.SimpleNamespace(total=torch.zeros(4, device=device))

    def accumulate(x):
        box.total = box.total + x.sum(0)

    return accumulate, lambda: [box.total], nothing


@refused("new tensor on every call")
def state_that_is_passed_on(device):
    box = [torch.zeros((), device=device)]

    def previous(x):
        old, box[0] = box[0], x.sum()
        return old

    return previous, lambda: list(box), nothing


@refused("a tensor that the last one did not")
def tensors_from_where_no_name_leads(device):
    take = iter(list(map(torch.clone, torch.randn(CALLS, 4).to(device)))).__next__
    return lambda x: x + take(), nothing, nothing


@refused("new SimpleNamespace")
def result_that_cannot_be_rebuilt(device):
    box = types.SimpleNamespace(y=None)

    def fn(x):
        box.y = types.SimpleNamespace(z=x + 1)

    return fn, lambda: [box.y and box.y.z], lambda call: setattr(box, "y", None)


@refused("random numbers on the CPU")
def layer_drop(device):
    return lambda x: x * bool(torch.rand((), dtype=torch.float64) < 2), nothing, nothing


@refused("changes a list, a dict or a shape in its arguments")
def argument_that_is_transposed_in_place(device):
    return lambda x: x.t_() + 1, nothing, nothing


@refused("it changes one of torch's global settings")
def setting_that_is_left_changed(device):
    def fn(x):
        torch.set_float32_matmul_precision("high")
        return x + 1

    return fn, nothing, lambda call: torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_before_it_has_changed_anything(graphs, name):
    program, says = REFUSED[name]
    want, _, _ = history(program, lambda fn: fn, graphs.device)
    got, _, error = history(program, dp.graphed, graphs.device)
    with pytest.raises(RuntimeError, match=says):
        raise error
    assert_close(got, want[: len(got)], rtol=1e-4, atol=1e-5)


def test_the_third_call_is_captured_and_each_call_runs_once(graphs):
    total = torch.zeros((), device=graphs.device)
    fast, seen = dp.graphed(lambda x: total.add_(x).clone()), []
    for _ in range(5):
        seen.append((fast(torch.ones_like(total)).item(), graphs.capture, graphs.replay))
    assert seen == [(1, 0, 0), (2, 0, 0), (3, 1, 1), (4, 1, 2), (5, 1, 3)]


def test_it_goes_on_once_a_value_stops_changing(graphs):
    config, x = {"scale": 0}, torch.ones(1, device=graphs.device)
    fast = dp.graphed(lambda x: x * config["scale"])
    with pytest.raises(RuntimeError, match="changes on every call"):
        for config["scale"] in range(20):
            fast(x)
    assert [fast(x).item() for _ in range(4)] == [config["scale"]] * 4 and graphs.replay == 2


def test_it_follows_its_arguments_and_keeps_earlier_results(graphs):
    def fn(pair, *, extra, scale):
        return {"y": (pair[0] @ pair[1] + extra["z"]) * scale, "n": len(pair[0])}

    fast, kept = dp.graphed(fn), []
    for size, scale in [(3, 1), (4, 1), (3, 2.5)] * 4:
        a, b, z = torch.rand(3, size, size, device=graphs.device)
        kept.append(
            [f((a, b.T), extra={"z": z[0].expand(size, -1)}, scale=scale) for f in (fast, fn)]
        )
    for got, want in kept:
        assert_close(got, want)
    assert (graphs.capture, graphs.replay) == (3, 6)


def test_it_follows_autocast_and_updates_under_it(graphs):
    model, x = nn.Linear(4, 4).to(graphs.device), torch.rand(2, 4, device=graphs.device)
    fast = dp.graphed(model)
    with torch.inference_mode():
        assert {fast(x.clone()).dtype for _ in range(4)} == {torch.float32}
    for _ in range(4):
        with torch.no_grad(), torch.autocast(graphs.device.type, torch.bfloat16):
            model.weight.add_(1)
            assert_close(fast(x), model(x))
    assert graphs.replay == 4


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, y, state: (x, y),
        lambda x, y, state: (x, x),
        lambda x, y, state: (x[1:], x[:-1]),
        lambda x, y, state: (x[:2], x[1:3]),
        lambda x, y, state: (x[2:], x[:2]),
        lambda x, y, state: (x[::2], x[1:3]),
        lambda x, y, state: (x[::2], y[::2]),
        lambda x, y, state: (state, y),
        lambda x, y, state: (x, state),
    ],
)
def test_writes_reach_the_arguments_and_whatever_shares_their_memory(graphs, pick):
    def play(wrap):
        x, y, state = (torch.arange(4.0, device=graphs.device) for _ in range(3))

        def fn(a, b):
            a.add_(1), state.mul_(2), a.contiguous().add_(1)
            return a + b + state.sum()

        fn = wrap(fn)
        others = [t.clone() for t in pick(x, y, state)]
        results = [fn(*others) for _ in range(3)] + [fn(*pick(x, y, state)) for _ in range(4)]
        return results, x, y, state

    assert_close(play(dp.graphed), play(lambda fn: fn))
    assert graphs.replay


def test_rows_of_one_matrix_are_replayed(graphs):
    fast = dp.graphed(lambda a, b: a.add_(b))
    rows = torch.ones(2, 3, device=graphs.device)
    for _ in range(5):
        fast(*rows)
    assert rows.tolist() == [[6] * 3, [1] * 3] and graphs.replay == 3


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_writes_its_statistics_only_in_training(graphs, training):
    norm = nn.BatchNorm1d(2).to(graphs.device).train(training).requires_grad_(False)
    fast = dp.graphed(lambda x: norm(x.expand(3, 2)))
    for _ in range(5):  # an argument that the function writes to by another name is not replayed
        fast(norm.running_mean)
    assert graphs.replay == (0 if training else 3)


def test_results_share_memory_as_the_plain_ones_do(graphs):
    def fn(x):
        y = x * 2
        return y, y[1:], x[1]

    fast = dp.graphed(fn)
    for _ in range(4):
        x = torch.ones(3, device=graphs.device)
        whole, part, of_input = fast(x)
        whole.add_(1), x.add_(4)
        assert part.tolist() == [3, 3] and of_input.item() == 5


def test_a_parameter_among_the_arguments_is_used_where_it_is(graphs):
    def descend(weight, x):
        (weight * x).sum().backward()
        with torch.no_grad():
            weight -= weight.grad
        weight.grad = None

    weight, fast = nn.Parameter(torch.zeros(2, device=graphs.device)), dp.graphed(descend)
    for _ in range(5):
        fast(weight, torch.ones_like(weight))
    assert weight.tolist() == [-5, -5] and graphs.replay == 3


def test_autograd_is_told_of_each_write_and_of_no_other(graphs):
    state, read, x = (torch.ones(2, device=graphs.device) for _ in range(3))
    weight = torch.ones(2, device=graphs.device, requires_grad=True)
    fast = dp.graphed(lambda x: (state.add_(read), x.mul_(1), state.mul_(1)))
    for call in range(1, 6):
        loss = (weight * state).sum()
        fast(x)
        assert (state._version, x._version, read._version) == (2 * call, call, 0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_failed_capture_leaves_the_same_gradients_and_versions(graphs):
    model = nn.Linear(2, 1).to(graphs.device)
    step = training_step(model, torch.optim.SGD(model.parameters(), 0.1))
    fast, x = dp.graphed(lambda x: step(x).item()), torch.ones(2, device=graphs.device)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        for _ in range(9):
            gradient, version = model.weight.grad, model.weight._version
            fast(x)
    assert model.weight.grad is gradient and model.weight._version == version


def test_gradients_are_never_dropped_silently(graphs):
    fast, x = dp.graphed(nn.Linear(2, 2).to(graphs.device)), torch.ones(2, device=graphs.device)
    with pytest.raises(ValueError, match="requires grad.*no_grad"):
        fast(x.clone().requires_grad_())
    for _ in range(4):
        with pytest.raises(RuntimeError, match="drops gradients"):
            fast(x).sum().backward()


def test_a_hook_for_every_module_is_followed(graphs):
    fast, x = dp.graphed(nn.Identity()), torch.ones(1, device=graphs.device)
    assert [fast(x).item() for _ in range(3)] == [1] * 3
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: -y):
        assert [fast(x).item() for _ in range(3)] == [-1] * 3


def test_arguments_that_could_go_stale_are_refused(graphs):
    fast, x = dp.graphed(lambda x, other: x + 1), torch.ones(2, device=graphs.device)
    with pytest.raises(ValueError, match="on cpu"):
        fast(x, torch.tensor(2.0, dtype=torch.float64))
    with pytest.raises(TypeError, match="SimpleNamespace"):
        fast(x, types.SimpleNamespace(scale=2))


def test_the_graphs_used_longest_ago_are_dropped(graphs):
    fast = dp.graphed(lambda x: x + 1)
    for size in [1, 1, 1, 2, 2, 2, *range(3, MOST_SIGNATURES + 2), 2, 1]:
        fast(torch.ones(size, device=graphs.device))
    assert graphs.replay == 3


def test_too_much_state_is_refused_by_name(graphs, monkeypatch):
    monkeypatch.setattr(snapshots, "MOST_VALUES", 1000)
    vocabulary = list(range(2000))
    with pytest.raises(RuntimeError, match="over 1,000 Python values, at `vocabulary`"):
        dp.graphed(lambda x: x * len(vocabulary))(torch.ones(1, device=graphs.device))


@pytest.mark.parametrize("name", ["sgd_with_momentum_and_batch_norm", "scheduler_that_steps_once"])
@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_a_steady_training_step_needs_no_new_walk(graphs, monkeypatch, name):
    fn, _, before = FOLLOWED[name](graphs.device)
    fast, x = dp.graphed(fn), torch.rand(8, 4, device=graphs.device)
    for call in range(TURN):
        if call == 6:
            monkeypatch.setattr(states.State, "__init__", None)
        before(call)
        fast(x)
    assert graphs.replay >= 6


def test_dicts_are_checked_on_a_python_that_keeps_no_versions(graphs, monkeypatch):
    monkeypatch.setattr(guards, "HAS_VERSIONS", False)
    for name in ("setting", "hook", "renamed key", "nested dict", "new weight"):
        test_it_equals_the_plain_function(graphs, name)


def test_attribute_that_a_hot_loop_sets_is_followed(graphs):
    """Python specialises a store that it runs often, and must still mark the dict as changed."""
    config = dataclasses.make_dataclass("Config", ["scale"])(1)
    fast, x = dp.graphed(lambda x: x * config.scale), torch.ones(1, device=graphs.device)
    for scale in [1] * 200 + [2]:
        config.scale = scale
        assert fast(x).item() == scale


def test_shapes_are_checked_without_torchs_private_guard(graphs, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    test_it_equals_the_plain_function(graphs, "transposed data")


def test_a_timer_waits_until_the_replays_have_begun(graphs):
    fast, x = dp.graphed(torch.sin), torch.ones(2, device=graphs.device)
    measured = dp.measure(lambda: fast(x), repeats=5)
    assert graphs.replay == measured.calls - 2 and not any(
        "graphed" in w for w in measured.warnings
    )
    sizes = itertools.count(3)
    changing = dp.measure(lambda: fast(torch.ones(next(sizes), device=graphs.device)), repeats=5)
    assert any("graphed ran eagerly" in warning for warning in changing.warnings)


def test_with_no_gpu_tensor_it_is_the_plain_function():
    calls = []
    fast = dp.graphed(lambda x: calls.append(x) or x + 1)
    assert [fast(torch.tensor(n)).item() for n in range(12)] == list(range(1, 13)) and len(
        calls
    ) == 12
