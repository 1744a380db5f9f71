"""The error against start-ups that others have published."""

import json
import os
from pathlib import Path
from statistics import mean, median

import pytest

from moorage.app.estimating import estimate
from moorage.spec.config import ModelConfig
from moorage.spec.units import GIB

RENAMED = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "expert_parallel": "enable_expert_parallel"}
SWITCHES = ("language_model_only", "async_scheduling")


@pytest.fixture
def files(monkeypatch):
    """For each file, its start-ups with their estimates."""
    observations, models = os.environ.get("MOORAGE_TEST_OBSERVATIONS"), os.environ.get("MOORAGE_TEST_MODELS")
    if not (observations and models):
        pytest.skip("set MOORAGE_TEST_OBSERVATIONS to files of start-ups and MOORAGE_TEST_MODELS to their configs")
    monkeypatch.setenv("MOORAGE_MODEL_PATH", models)
    texts = (Path(file).read_text() for file in observations.split(os.pathsep))
    return [[(row, estimated(row)) for row in map(json.loads, text.splitlines())] for text in texts]


def estimated(row):
    renamed = {RENAMED.get(key, key): value for key, value in row.items()}
    keys = {"gpu": "H100"} | {key: value for key, value in renamed.items() if key in ModelConfig.model_fields}
    total = int(row["gpu_total_gib"] * GIB) if "gpu_total_gib" in row else None
    switches = {name: True for name in SWITCHES if row.get(name)}
    return estimate(**keys, engine_args=switches, gpu_memory=total, engine_version=row.get("vllm_version"))


def error(predicted_bytes, measured_gib):
    return abs(predicted_bytes / GIB / measured_gib - 1)


def caches(start_ups):
    stated = {"gpu", "vllm_version", "gpu_memory_utilization", "kv_cache_gib"}
    return [(row["kv_cache_gib"], got) for row, got in start_ups if stated <= row.keys() and row["kv_cache_gib"] > 0]


def test_weights_match(files):
    for start_ups in files:
        weighed = [(row["weights_gib"], got) for row, got in start_ups if "weights_gib" in row]
        assert mean(error(got.weights_bytes, real) for real, got in weighed) < 0.006


def test_the_cache_matches_and_a_modest_margin_covers_its_error(files):
    assert median(error(got.kv_cache_bytes, real) for each in files for real, got in caches(each)) < 0.01
    for pairs in map(caches, files):
        assert median(error(got.kv_cache_bytes, real) for real, got in pairs) < 0.02
        assert mean(got.kv_cache_bytes - got.margin_bytes > real * GIB for real, got in pairs) <= 0.05
        assert median(got.margin_bytes for _, got in pairs) <= GIB
