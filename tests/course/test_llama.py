"""`course.llama` against transformers, and what it refuses."""

import json

import pytest
import torch
from cells import require_prerequisites
from torch.testing import assert_close

import d2l_parallel as dp
from d2l_parallel.course.paths import chapters
from d2l_parallel.course.prerequisites import needs_of

safetensors = pytest.importorskip("safetensors.torch")
SMALL = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "initializer_range": 0.2,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def saved_by_transformers(folder, family="Llama", shard="1GB", **settings):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**SMALL | settings)
    theirs = getattr(transformers, f"{family}ForCausalLM")(config).requires_grad_(False)
    for parameter in theirs.parameters():
        if parameter.dim() == 1:
            parameter.uniform_(0.5, 1.5)
    theirs.save_pretrained(folder, max_shard_size=shard)
    return theirs.eval()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "num_key_value_heads": 2},
        {"tie_word_embeddings": False, "shard": "20KB", "head_dim": 16, "rms_norm_eps": 0.01},
        {"rope_parameters": LLAMA_3 | {"rope_theta": 500.0}, "head_dim": 32},
        {"family": "Mistral", "sliding_window": None, "num_key_value_heads": 3},
    ],
    ids=["tied", "untied and sharded", "Llama 3", "Mistral"],
)
def test_small_checkpoint_agrees_with_transformers(tmp_path, settings):
    theirs = saved_by_transformers(tmp_path, **settings)
    tokens = torch.randint(97, (2, 150))
    assert ("shard" in settings) == (len(list(tmp_path.glob("*.safetensors"))) > 1)
    assert_close(dp.course.llama(tmp_path)(tokens), theirs(tokens).logits, atol=1e-3, rtol=0)
    rope = theirs.config.rope_parameters  # as earlier versions of transformers wrote it:
    edit_config(
        tmp_path, rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope
    )
    assert_close(dp.course.llama(str(tmp_path))(tokens), theirs(tokens).logits, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_real_model_agrees_with_transformers():
    transformers = pytest.importorskip("transformers")
    chapter = chapters()[15]
    require_prerequisites(chapter)
    name = needs_of(chapter)["model"]["name"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = "A warp is 32 threads, which run each instruction together. " * 20
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert_close(dp.course.llama(name)(tokens), theirs(tokens).logits.detach(), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "are pickles"),
        (lambda f: (f / "model.safetensors").write_bytes(b"version https"), "is damaged"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is damaged"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: edit_config(f, num_hidden_layers=3), "has no model.layers.2"),
        (lambda f: edit_config(f, num_hidden_layers=1), "model.layers.1.* has no place"),
        (lambda f: edit_config(f, tie_word_embeddings=True), "lm_head.weight.* has no place"),
        (lambda f: edit_config(f, intermediate_size=41), r"\(40, 48\), but .* \(41, 48\)"),
    ],
)
def test_checkpoint_that_does_not_match_is_refused(tmp_path, spoil, says):
    saved_by_transformers(tmp_path)
    spoil(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=says):
        dp.course.llama(tmp_path)


@pytest.mark.parametrize("shard", ["missing.safetensors", "../outside.safetensors"])
def test_index_may_name_only_files_in_the_folder(tmp_path, shard):
    folder = tmp_path / "model"
    folder.mkdir()
    safetensors.save_file({"a": torch.ones(1)}, tmp_path / "outside.safetensors")
    (folder / "config.json").write_text(json.dumps(SMALL), encoding="utf-8-sig")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(FileNotFoundError, match=f"lacks {shard}"):
        dp.course.llama(folder)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"model_type": "qwen2"}, "model_type='qwen2'"),
        ({"model_type": "mistral"}, "sliding_window=4096"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures="),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type='yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "has no `factor`"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"num_key_value_heads": 4}, "num_key_value_heads=4"),
        ({"hidden_size": None}, "has no `hidden_size`"),
        ({"vocab_size": 1.5}, "vocab_size"),
    ],
)
def test_config_that_is_not_implemented_is_refused_by_name(changes, says):
    with pytest.raises((ValueError, TypeError), match=says):
        dp.course.llama(SMALL | changes)


def test_cache_gives_the_logits_of_the_whole_sequence(device):
    model = dp.course.llama(SMALL | {"num_key_value_heads": 2}, dtype=torch.float64, device=device)
    tokens = torch.randint(97, (2, 12), device=device)
    cache = {}
    parts = [model(part, cache) for part in tokens.split([5, 1, 4, 2], 1)]
    assert_close(torch.cat(parts, 1), model(tokens))


def test_casting_keeps_the_frequencies_and_the_tied_head():
    model = dp.course.llama(SMALL | {"tie_word_embeddings": True})
    before = model.frequencies.clone()
    assert model.bfloat16().frequencies.equal(before)
    assert model.head.weight is model.embedding.weight


@pytest.mark.parametrize("dtype", ["bfloat16", torch.int8, torch.float8_e4m3fn])
def test_dtype_must_be_one_that_torch_computes_in(dtype):
    with pytest.raises(TypeError, match="such as torch.bfloat16"):
        dp.course.llama(SMALL, dtype=dtype)


def test_no_network_is_named(monkeypatch, tmp_path):
    settings = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(settings, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(settings, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConnectionError, match="cannot be downloaded"):
        dp.course.llama("HuggingFaceTB/SmolLM2-135M-Instruct")
    with pytest.raises(NotADirectoryError, match="is not a folder"):
        dp.course.llama(tmp_path / "nowhere")
