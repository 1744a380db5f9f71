"""What a model is for, and whether it can read a prompt in pieces."""

import pytest
from sizing.builders import ENCODER, LLAMA_8B, VISION, WINDOWED, llama, memory, save

from moorage.sizing.hub import read_model
from moorage.spec.config import ModelConfig


@pytest.mark.parametrize(
    ("changes", "task", "runner"),
    [
        ({}, "generate", "generate"),
        (ENCODER, "embed", "pooling"),
        ({"architectures": ["MistralModel"]}, "embed", "pooling"),
        (ENCODER | {"architectures": ["BertForSequenceClassification"]}, "classify", "pooling"),
        ({"architectures": ["JinaVLForRanking"]}, "classify", "pooling"),
        ({"architectures": ["Qwen2_5OmniModel"]}, "generate", "generate"),
        ({"model_type": "qwen3_asr"}, "transcribe", "generate"),
    ],
)
def test_the_task_follows_the_architecture(changes, task, runner):
    shape = llama(**changes)
    assert (shape.task, shape.runner) == (task, runner)


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        WINDOWED | {"use_bidirectional_attention": True},
        {"architectures": ["LlamaBidirectionalModel"], "model_type": "llama_bidirec"},
    ],
)
def test_a_decoder_that_attends_both_ways_embeds_and_keeps_no_cache(changes):
    shape = llama(**changes)
    assert (shape.causal, shape.task, shape.known) == (False, "embed", True)
    assert memory(shape).cache_bytes_for(1) == 0


@pytest.mark.parametrize(
    ("pooling", "whole"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}, True),
        ({"pooling_mode_cls_token": True}, True),
        ({"pooling_mode": "mean"}, True),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True, "include_prompt": True}, False),
        ({"pooling_mode": "lasttoken"}, False),
    ],
)
def test_pooling_over_all_tokens_needs_the_whole_prompt(tmp_path, pooling, whole):
    save(tmp_path, b"[]", "modules.json")
    save(tmp_path / "1_Pooling", pooling)
    shape = read_model(ModelConfig(model=save(tmp_path)))
    assert (shape.causal, shape.task, shape.whole_prompt) == (True, "embed", whole)


def test_only_a_model_that_attends_both_ways_within_an_image_needs_it_in_one_step():
    assert llama(**VISION).media_tokens == 0
    assert llama(**VISION | {"model_type": "gemma3"}).media_tokens == 256
    gemma4 = llama(**VISION | {"text_config": LLAMA_8B | {"use_bidirectional_attention": "vision"}})
    assert (gemma4.media_tokens, gemma4.causal) == (2496, True)
