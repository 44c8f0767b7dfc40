import pytest
import torch
from numba import cuda

import d2l_parallel as dp


def asserts(answer):
    assert answer == 32, "Count the lanes."


@pytest.mark.parametrize(
    ("marker", "says"),
    [
        (asserts, "Count the lanes."),
        (lambda n: None if n == 32 else "Too many.", "Too many."),
        (lambda n: n == 32, "not the answer"),
        (lambda n: torch.tensor(n) == 32, "not the answer"),
        (lambda n: {32: True}[n], "raised KeyError: 64"),
    ],
)
def test_teachers_own_function(marker, says):
    right, wrong = dp.check(marker, 32), dp.check(marker, 64)
    assert right.passed and right and repr(right).endswith("right.")
    assert not wrong.passed and not wrong and says in repr(wrong)


def test_dots_are_found_in_data_and_in_code_but_not_in_an_index():
    def half_done(x):
        y = ...
        return x + y

    for answer in [..., {"a": 1, "b": ...}, [1, (2, ...)], half_done, dp.kernel(half_done)]:
        assert "not answered" in dp.check(lambda _: True, answer).message
    assert dp.check(lambda _: True, lambda x: x[..., 0]).passed


def test_kernel_may_come_with_either_decorator_or_none():
    def scale(x, factor):
        for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
            x[i] *= factor

    assert all(dp.check("scale", k).passed for k in (scale, dp.kernel(scale), cuda.jit(scale)))


def test_marking_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    dp.check(lambda _: torch.rand(1) < 2, 0)
    assert torch.equal(torch.get_rng_state(), before)


def test_unknown_exercise_names_the_near_ones():
    with pytest.raises(ValueError, match="'row_sum'. Try: row_sums"):
        dp.check("row_sum", 1)
    with pytest.raises(TypeError, match="`exercise` must be a name"):
        dp.check({"a": 1}, "scale")
