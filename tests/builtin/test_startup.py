"""Failures to start, each named in the log's last line."""

import json
import socket
from dataclasses import replace

import pytest
import torch
from builtin.launching import DEFAULT_FLAGS, GPT2, MIB, MINILM, SMOL, Engine, folder_of
from builtin.references import save_tiny_model

from moorage.builtin.batching import Batcher
from moorage.builtin.devices import check_room
from moorage.builtin.errors import StartupError
from moorage.builtin.loading import load_language_model, load_tokenizer
from moorage.builtin.settings import parse_settings

CPU = torch.device("cpu")


def settings_for(folder, **flags):
    flags = DEFAULT_FLAGS | {"model": folder, "port": 1} | flags
    return parse_settings([f"--{name.replace('_', '-')}={value}" for name, value in flags.items()])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def test_a_taken_port_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken, Engine(tiny, port=taken.getsockname()[1]) as engine:
        assert engine.last_words().startswith(f"error: cannot listen on 127.0.0.1:{engine.port}")


def test_a_bad_flag_is_named(tiny):
    with Engine(tiny, max_num_seqs=0) as engine:
        assert engine.last_words().startswith("error: argument --max-num-seqs")


def test_a_cache_smaller_than_one_request_is_named_without_a_traceback(tiny):
    with Engine(tiny, kv_cache_bytes=17 * 4096) as engine:
        assert engine.last_words().startswith("error: a KV cache of 69,632 bytes holds 240 tokens, fewer than one")
        assert "Traceback" not in engine.log


@pytest.mark.parametrize(
    ("model", "flags", "says"),
    [
        (GPT2, {"max_model_len": 2048}, "has 1,024 positions"),
        (GPT2, {"tensor_parallel_size": 2}, "cannot split gpt2"),
        (SMOL, {"tensor_parallel_size": 2}, "2 ranks do not divide 3 key-value heads"),
        (MINILM, {}, "check that runner: generate suits this model"),
    ],
)
def test_a_model_that_cannot_run_as_asked_is_refused(model, flags, says):
    with pytest.raises(StartupError, match=says):
        load_language_model(settings_for(folder_of(model), **flags), CPU)


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ({"model_type": "unheard-of"}, "cannot load the config.*unheard-of"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "set trust_remote_code"),
        ({"model_type": "llama"}, "cannot load the llama model"),
    ],
)
def test_a_folder_that_transformers_cannot_load_is_refused(tmp_path, config, says):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=says):
        load_language_model(settings_for(tmp_path), CPU)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(StartupError, match="name one with the tokenizer key"):
        load_tokenizer(settings_for(tmp_path), tmp_path)


@pytest.mark.parametrize("model_type", ["mamba", "bloom"])
def test_an_architecture_that_cannot_be_batched_is_refused(tmp_path, model_type):
    settings = settings_for(save_tiny_model(tmp_path, model_type))
    with pytest.raises(StartupError, match=r"cannot batch .* use engine: vllm"):
        Batcher(load_language_model(settings, CPU), settings, on_failure=pytest.fail)


def test_a_cache_past_the_budget_is_refused(tiny):
    settings = settings_for(tiny, memory_bytes=2**40)
    check_room(settings, 96 * MIB)
    with pytest.raises(StartupError, match="out of memory"):
        check_room(replace(settings, memory_bytes=128 * MIB), 96 * MIB)


def test_overrides_are_applied_to_the_config(tiny):
    model = load_language_model(settings_for(tiny, hf_overrides='{"num_hidden_layers": 1}'), CPU)
    assert len(model.model.layers) == 1
