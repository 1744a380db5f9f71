"""Counts from a config against the models that transformers builds from it, and against real checkpoints."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from sizing.builders import memory
from sizing.recent_families import RECENT

from moorage.sizing.hub import read_model
from moorage.sizing.models.describe import describe
from moorage.sizing.models.families import FAMILIES
from moorage.spec.config import ModelConfig

NATIVE = [name for name in FAMILIES if name in transformers.CONFIG_MAPPING]
INSIDE_ANOTHER_MODEL = [name for name in NATIVE if any(mark in name for mark in ("_vl", "omni", "qwen4", "whisper"))]
# Where transformers' defaults describe no model that could be built or published.
CHANGES = {
    "ministral": {"head_dim": 128},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "glm4_moe": {"head_dim": 128},
    "mistral3": {"tie_word_embeddings": False},
    "kimi_k25": {"tie_word_embeddings": False},
    "bloom": {"hidden_size": 1024},
}
EXACT = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "gpt2", "bert"}


def counted(config, architecture):
    shape = describe(config.to_dict() | {"architectures": [architecture]})
    return memory(shape, None, engine="builtin").weights_bytes // 4, shape


def built(auto, config):
    with torch.device("meta"):
        model = auto.from_config(config)
    return sum(parameter.numel() for parameter in model.parameters()), type(model).__name__


@pytest.mark.parametrize("model_type", [name for name in NATIVE if name not in INSIDE_ANOTHER_MODEL])
def test_a_language_model_has_the_parameters_that_transformers_gives_it(model_type):
    config = transformers.AutoConfig.for_model(model_type, **CHANGES.get(model_type, {}))
    family = FAMILIES[model_type]
    real, architecture = built(transformers.AutoModelForCausalLM if family.causal else transformers.AutoModel, config)
    ours, shape = counted(config, architecture)
    assert shape.known
    assert ours == pytest.approx(real, rel=0 if model_type in EXACT else 1e-3 if family.causal else 1e-2)
    assert shape.has_tp_plan == bool(config.base_model_tp_plan)


@pytest.mark.parametrize(
    "model_type",
    [
        "llava",
        "llava_next",
        "gemma3",
        "mistral3",
        "llama4",
        "qwen2_vl",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_vl_moe",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen4_moe",
        "gemma4",
        "kimi_k25",
    ],
)
def test_a_vision_model_has_about_the_parameters_that_transformers_gives_it(model_type):
    config = transformers.AutoConfig.for_model(model_type, **CHANGES.get(model_type, {}))
    real, architecture = built(transformers.AutoModelForImageTextToText, config)
    ours, shape = counted(config, architecture)
    assert shape.known
    assert ours == pytest.approx(real, rel=5e-3)


@pytest.mark.parametrize("model_type", ["qwen2_audio", "qwen3_asr", "voxtral"])
def test_a_model_that_hears_has_about_the_parameters_that_transformers_gives_it(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    real, architecture = built(transformers.AutoModelForMultimodalLM, config)
    ours, shape = counted(config, architecture)
    assert shape.known
    assert ours == pytest.approx(real, rel=5e-3)


def assert_counted_as_transformers_builds(data, rel):
    """From the config as it is published, and again as transformers would save it. Of Omni, only the thinker."""
    data = {key: value for key, value in data.items() if key != "quantization_config"}
    fields = json.loads(json.dumps(data))
    config = transformers.AutoConfig.for_model(fields.pop("model_type"), **fields)
    inner = getattr(config, "thinker_config", config)
    autos = (transformers.AutoModelForSpeechSeq2Seq, transformers.AutoModelForMultimodalLM)
    auto = next((each for each in autos if type(inner) in each._model_mapping), transformers.AutoModelForCausalLM)
    real, _ = built(auto, inner)
    for form in (data, json.loads(config.to_json_string(use_diff=False))):
        shape = describe(form)
        assert shape.known
        assert memory(shape, None, engine="builtin", runner="generate").weights_bytes // 4 == pytest.approx(
            real, rel=rel
        )


@pytest.mark.parametrize("name", RECENT)
def test_a_recent_family_has_the_parameters_that_transformers_gives_it(name):
    assert_counted_as_transformers_builds(RECENT[name], rel=3e-3)


@pytest.fixture
def published():
    if not (folder := os.environ.get("MOORAGE_TEST_MODELS")):
        pytest.skip("set MOORAGE_TEST_MODELS to a folder of published configs")
    return {path.parent: json.loads(path.read_text()) for path in sorted(Path(folder).glob("*/*/config.json"))}


def test_every_published_config_is_known(published):
    assert [folder.name for folder in published if not read_model(ModelConfig(model=str(folder))).known] == []


@pytest.mark.parametrize(
    "model_type", ["gemma4", "qwen3_5", "qwen3_5_moe", "nemotron_h", "deepseek_v4", "whisper", "qwen2_5_omni"]
)
def test_published_configs_of_recent_families_have_the_parameters_that_transformers_gives_them(published, model_type):
    configs = [data for data in published.values() if data["model_type"] == model_type]
    assert configs
    by_size = {describe(data | {"quantization_config": None}).stack: data for data in configs}
    for data in by_size.values():
        assert_counted_as_transformers_builds(data, rel=3e-3)


@pytest.mark.parametrize("model_type", ["arcee", "ernie4_5_moe", "exaone_moe", "hy_v3", "kimi_linear", "sarvam_mla"])
def test_the_guess_about_an_unknown_family_is_close_when_it_uses_the_usual_fields(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    real, architecture = built(transformers.AutoModelForCausalLM, config)
    ours, shape = counted(config, architecture)
    assert shape.guessed
    assert ours == pytest.approx(real, rel=1e-2)


@pytest.mark.parametrize(
    ("name", "runner", "length"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "generate", 8192),
        ("openai-community/gpt2", "generate", 1024),
        ("sentence-transformers/all-MiniLM-L6-v2", "pooling", 256),
    ],
)
def test_a_real_checkpoint_holds_exactly_the_counted_values(name, runner, length):
    shape = read_model(ModelConfig(model=name))
    path = hf_hub_download(name, "model.safetensors", revision=shape.revision)
    with safe_open(path, "pt") as file:
        weights = [key for key in file.keys() if not key.endswith((".attn.bias", "position_ids"))]  # noqa: SIM118
        stored = sum(torch.Size(file.get_slice(key).get_shape()).numel() for key in weights)
    assert memory(shape, None, engine="builtin").weights_bytes == 4 * stored
    assert (shape.runner, shape.max_length, shape.revision) == (runner, length, Path(path).parent.name)
