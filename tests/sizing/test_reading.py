"""Model folders as people have them, good and bad."""

import json
import random

import pytest
from sizing.builders import AWQ, HYBRID, LATENT, LLAMA_8B, MIXTURE, VISION, WINDOWED, llama, save, stages
from sizing.recent_families import RECENT

from moorage.sizing.hub import read_model
from moorage.sizing.models.files import MAX_FILE_BYTES
from moorage.spec.config import ModelConfig
from moorage.spec.findings import InputError, Location


def read(source, **keys):
    return read_model(ModelConfig(model=source, **keys))


def refusal(source, **keys):
    with pytest.raises(InputError) as raised:
        read(source, **keys)
    [finding] = raised.value.findings
    return finding


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert read(save(tmp_path, json.dumps(LLAMA_8B, indent=2).replace("\n", "\r\n").encode(encoding))) == llama()


def test_the_model_path_is_searched_in_any_letter_case(tmp_path, monkeypatch):
    save(tmp_path / "second" / "Org" / "Model-8B")
    monkeypatch.setenv("MOORAGE_MODEL_PATH", f"{tmp_path / 'absent'}::{tmp_path / 'second'}")
    assert read("org/MODEL-8b") == llama()


def test_overrides_apply_before_sizing_and_reach_into_a_nested_model(tmp_path):
    shape = read(save(tmp_path, VISION), hf_overrides={"text_config": {"num_hidden_layers": 4}})
    assert (shape.layers, shape.hidden_size) == (4, 4096)


def test_quantization_is_found_beside_an_older_config(tmp_path):
    save(tmp_path, {"w_bit": 4, "q_group_size": 128}, "quant_config.json")
    assert read(save(tmp_path)) == llama(quantization_config=AWQ)


def test_sentence_transformers_files_make_any_model_pool_at_their_length(tmp_path):
    save(tmp_path, [], "modules.json")
    save(tmp_path, {"max_seq_length": 384}, "sentence_bert_config.json")
    shape = read(save(tmp_path))
    assert (shape.runner, shape.max_length) == ("pooling", 384)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("num_attention_heads", 0),
        ("num_key_value_heads", 64),
        ("hidden_size", "4096"),
        ("hidden_size", True),
        ("intermediate_size", 1.5),
        ("vocab_size", -1),
        ("vocab_size", float("nan")),
        ("num_hidden_layers", 10**12),
        ("max_position_embeddings", [1]),
        ("architectures", "LlamaForCausalLM"),
        ("quantization_config", "awq"),
        ("layer_types", ["full_attention"]),
    ],
)
def test_an_absurd_field_is_named_at_its_line(tmp_path, field, value):
    finding = refusal(save(tmp_path, LLAMA_8B | {field: value}))
    lines = (tmp_path / "config.json").read_text().splitlines()
    assert (finding.code, finding.location.path) == ("model-config-invalid", field)
    assert field in finding.message
    assert f'"{field}"' in lines[finding.location.line - 1]


def test_a_nested_field_is_not_mistaken_for_its_namesake(tmp_path):
    finding = refusal(save(tmp_path, VISION | {"vision_config": {"depth": 2, "hidden_size": -4}}))
    assert finding.location.path == "vision_config.hidden_size"
    assert "-4" in (tmp_path / "config.json").read_text().splitlines()[finding.location.line - 1]


@pytest.mark.parametrize("field", ["hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"])
def test_a_missing_size_is_not_guessed(tmp_path, field):
    config = {key: value for key, value in LLAMA_8B.items() if key != field}
    assert f"{field} is missing" in refusal(save(tmp_path, config)).message


def test_an_unknown_architecture_may_give_a_size_for_each_layer():
    assert llama(model_type="novel", intermediate_size=[1024, 14336]) == llama(model_type="novel")


def test_an_unknown_architecture_without_the_usual_fields_is_not_sized(tmp_path):
    finding = refusal(save(tmp_path, {"model_type": "novel", "hidden_size": 768, "vocab_size": 50000}))
    assert "num_attention_heads is missing\nMoorage does not know the model type 'novel'" in finding.message


def test_a_bad_override_is_blamed_on_the_override(tmp_path):
    assert refusal(save(tmp_path), hf_overrides={"hidden_size": 0}).location == Location(path="hf_overrides")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b'{\n"a": 1,\n}', "not JSON"),
        (b"[]", "JSON object"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b"[" * 500_000, "too deep"),
        (b'{"a": ' + b"9" * 100_000 + b"}", "too long"),
        (b" " * (MAX_FILE_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_config_says_why(tmp_path, content, cause):
    finding = refusal(save(tmp_path, content))
    assert cause in finding.message
    assert finding.location.file == str(tmp_path / "config.json")


@pytest.mark.parametrize("pattern", ["re:(.*)*x", "re:.*.*.*.*.*.*.*x", "re:["])
def test_a_pattern_that_is_broken_or_would_take_for_ever_is_refused(tmp_path, pattern):
    config = LLAMA_8B | {"quantization_config": AWQ | {"ignore": [pattern]}}
    assert refusal(save(tmp_path, config)).location.path == "quantization_config.ignore"


def test_a_missing_folder_or_file_is_not_looked_for_on_the_hub(tmp_path):
    assert "has no config.json" in refusal(str(tmp_path)).message
    assert "neither a folder nor a hub id" in refusal(str(tmp_path / "absent")).message
    assert refusal(save(tmp_path), adapters={"tuned": str(tmp_path)}).location.path == "adapters"


def outcome_of_sizing(folder, config):
    try:
        sized = stages(read(save(folder, config)), tensor_parallel_size=2, pipeline_parallel_size=2)
        assert all(stage.weights_bytes > 0 and stage.tokens_in(2**40) >= 0 for stage in sized)
    except InputError as invalid:
        return invalid.findings[0].code
    return "sized"


def test_no_damage_to_a_config_ends_in_a_traceback(tmp_path):
    kinds = [
        {},
        MIXTURE,
        LATENT,
        WINDOWED,
        HYBRID,
        VISION,
        {"quantization_config": AWQ},
        {"rope_scaling": {"factor": 2}},
    ]
    values = [None, 0, 1, 3, -1, 0.001, 2**22, 10**30, float("inf"), "", "x", True, [], [0], {}, {"x": {}}]
    draw, outcomes = random.Random(0), set()
    for _ in range(1500):
        config = json.loads(json.dumps(LLAMA_8B | draw.choice(kinds) | draw.choice(kinds)))
        section = draw.choice([config, *(each for each in config.values() if isinstance(each, dict))])
        section[draw.choice(list(section))] = draw.choice(values)
        outcomes.add(outcome_of_sizing(tmp_path, config))
    assert outcomes == {"sized", "model-config-invalid"}


def test_no_damage_to_a_recent_familys_config_ends_in_a_traceback(tmp_path):
    def sections(config):
        return [config, *(found for each in config.values() if isinstance(each, dict) for found in sections(each))]

    weights = {"weights": {"num_bits": 4}, "targets": ["re:.*mlp"]}
    mixed = {"quant_algo": "MIXED_PRECISION", "kv_cache_scheme": {"num_bits": 8}, "dynamic": {"-:x": 0}}
    schemes = [
        None,
        mixed | {"config_groups": {"a": weights}},
        mixed | {"quantized_layers": {"mlp": {"quant_algo": "FP8"}}},
    ]
    values = [None, 0, 1, 3, -1, 0.001, 2**22, float("inf"), "", "x", "E", True, [], [0], ["moe"], {}, {"1": {"x": 1}}]
    draw, outcomes = random.Random(0), set()
    for _ in range(1500):
        config = json.loads(json.dumps(draw.choice([*RECENT.values()]) | {"quantization_config": draw.choice(schemes)}))
        section = draw.choice(sections(config))
        section[draw.choice([*section, "per_layer_config"])] = draw.choice(values)
        outcomes.add(outcome_of_sizing(tmp_path, config))
    assert outcomes == {"sized", "model-config-invalid"}
