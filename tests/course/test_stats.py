import pytest

import d2l_parallel as dp


def test_format_is_the_bots():
    def make(batch_size):
        if batch_size == 8:
            raise MemoryError
        totals = {"PyTorch": 7.3058, "OneFlow": 6.3194}
        return {name: dp.Measurement([total / 50] * 50) for name, total in totals.items()}

    s = dp.sweep(make, {"batch_size": [16, 8]})
    setting = "input_shape=[16, 3, 224, 224], backward is enabled"
    assert dp.course.speed_stats(s).splitlines() == [
        f"GPU Name: {s.machine['device']}",
        "",
        f"PyTorch resnet50 time: 146.1ms (= 7305.8ms / 50, {setting})",
        f"OneFlow resnet50 time: 126.4ms (= 6319.4ms / 50, {setting})",
        "Relative speed: 1.16 (= 146.1ms / 126.4ms)",
        "",
        "resnet50 ran out of memory (input_shape=[8, 3, 224, 224])",
    ]
    mine = dp.course.speed_stats(s, model="mlp", input_shape=[4], backward=False)
    assert "mlp time: 146.1ms (= 7305.8ms / 50, input_shape=[16, 4], backward is disabled)" in mine


def test_other_sweeps_are_refused(small_sweep):
    with pytest.raises(ValueError, match="batch_size"):
        dp.course.speed_stats(small_sweep)
