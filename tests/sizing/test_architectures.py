"""Counts from a config against the models that transformers builds from it, and against real checkpoints."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from sizing.builders import memory

from moorage.sizing.hub import read_model
from moorage.sizing.models.describe import describe
from moorage.sizing.models.families import FAMILIES
from moorage.spec.config import ModelConfig

NATIVE = [name for name in FAMILIES if name in transformers.CONFIG_MAPPING]
INSIDE_A_VISION_MODEL = [name for name in NATIVE if "_vl" in name]
# Where transformers' defaults describe no model that could be built or published.
CHANGES = {
    "ministral": {"head_dim": 128},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "glm4_moe": {"head_dim": 128},
    "mistral3": {"tie_word_embeddings": False},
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


@pytest.mark.parametrize("model_type", [name for name in NATIVE if name not in INSIDE_A_VISION_MODEL])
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
    ],
)
def test_a_vision_model_has_about_the_parameters_that_transformers_gives_it(model_type):
    config = transformers.AutoConfig.for_model(model_type, **CHANGES.get(model_type, {}))
    real, architecture = built(transformers.AutoModelForImageTextToText, config)
    ours, shape = counted(config, architecture)
    assert shape.known
    assert ours == pytest.approx(real, rel=5e-3)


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
