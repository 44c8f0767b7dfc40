"""Chapters 13 to 16: what their text says that their recordings show."""

import itertools

import pytest
import torch
from recorded import result, runs


def gain(comparison, before, after):
    return comparison[before].median / comparison[after].median


def test_wgmma_alone_is_no_faster_than_chapter_9():
    assert 0.8 < gain(result("hopper_wgmma"), "chapter 9", "wgmma") < 1.05


@pytest.mark.parametrize("step", ["tma", "ring", "specialised", "persistent"])
def test_each_later_step_is_faster_than_the_one_before(step):
    c = result(f"hopper_{step}")
    _, before, after = c
    assert gain(c, before, after) > 1.02


def test_persistent_grid_reaches_cublas_and_gains_most_on_a_short_main_loop():
    square, short = (result("hopper_persistent", run) for run in range(2))
    assert all(c.speedup("persistent").value > 0.93 for c in (square, short))
    gains = [gain(c, "specialised", "persistent") for c in (square, short)]
    assert gains[0] < 1.3 and 1.6 < gains[1] < 2.1


def test_overlap_gains_little_and_the_package_catches_up_with_cudnn():
    c = result("hopper_overlap")
    assert gain(c, "chapter 10", "no overlap") > 1.1
    assert 1 < gain(c, "no overlap", "overlap") < 1.1
    assert gain(c, "overlap", "the package") > 1.1 and c.speedup("the package").value > 0.97


def test_triton_softmax_is_as_fast_as_chapter_3s():
    assert gain(result("triton_softmax"), "chapter 3", "Triton") == pytest.approx(1, abs=0.1)


def test_compiler_comes_close_to_our_rms_norm():
    c = result("triton_rms_norm")
    assert 0.95 < c.speedup("ours").value < 1.25 and c.verdict("eager") == "slower"


def test_no_tile_size_wins_everywhere_and_tuning_keeps_up_with_both():
    sweep = result("triton_tiles")
    assert gain(sweep.at(size=512), "128 × 256", "64 × 64") > 1.5
    assert gain(sweep.at(size=8192), "64 × 64", "128 × 256") > 1.5
    for c, fixed in itertools.product(sweep.comparisons, ["64 × 64", "128 × 256"]):
        assert gain(c, fixed, "tuned") > 0.93


@pytest.mark.parametrize("run", [0, 1], ids=["forward", "backward"])
def test_triton_attention_lies_between_the_flash_backend_and_cudnn(run):
    c = result("triton_attention", run)
    assert c.verdict("ours") == "faster" and gain(c, "ours", "torch's cuDNN") > 1


def test_training_gives_the_losses_of_sdpa():
    theirs, ours = result("triton_training")
    assert ours[-1] < ours[0] / 2 and not ours.equal(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)


def test_inductor_reads_each_input_once_and_writes_each_output_once():
    code = result("inductor_kernel")
    assert "triton_per_fused" in code and "r0_index" in code
    assert (code.count("tl.load("), code.count("tl.store(")) == (3, 2)


def test_more_tokens_are_nearly_free_until_the_step_is_compute_bound():
    steps, _ = result("llama_steps")
    one, _, few, some, many = (row["median"] for row in steps.rows())
    assert few < 1.4 * one and many > 5 * some


def test_fusion_and_int4_each_speed_up_decode():
    assert "The logits agree: True" in runs("llama_fused")[0].printed
    assert result("llama_fused").speedup("fused").low > 1.25
    assert 2 < result("llama_int4").speedup("int4").value < 16 / 4.25


def test_paged_attention_nears_a_copy_and_splits_matter_most_for_one_sequence():
    many, one = (result("paged_bandwidth", run) for run in range(2))
    assert many.speedup("splits").value > 0.7
    assert one.speedup("splits").value > 2 * gain(many, "no splits", "splits") > 2


def test_graphs_and_then_the_overlap_speed_up_the_engine():
    c = result("serving_versions")
    assert c.speedup("graphs").low > 2 and gain(c, "graphs", "graphs, overlapped") > 1.1


def test_overlap_narrows_the_gaps_between_steps():
    in_turn, overlapped = (trace.summary() for trace in result("serving_timelines").values())
    assert overlapped.idle < 0.8 * in_turn.idle


def test_batching_buys_throughput_and_serial_serving_does_not():
    rounds = result("serving_rounds")

    def growth(name, requests, context=128):
        many, one = (rounds.at(requests=n, context=context)[name].median for n in (requests, 1))
        return many / one

    assert growth("serial", 256) == pytest.approx(256, rel=0.2)
    assert growth("batched", 16) < 1.5
    assert 1.5 < growth("batched", 256) < growth("batched", 256, context=1024)
