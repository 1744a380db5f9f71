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


@pytest.fixture
def start_ups(monkeypatch):
    observations, models = os.environ.get("MOORAGE_TEST_OBSERVATIONS"), os.environ.get("MOORAGE_TEST_MODELS")
    if not (observations and models):
        pytest.skip("set MOORAGE_TEST_OBSERVATIONS to a file of start-ups and MOORAGE_TEST_MODELS to their configs")
    monkeypatch.setenv("MOORAGE_MODEL_PATH", models)
    return [(row, estimated(row)) for row in map(json.loads, Path(observations).read_text().splitlines())]


def estimated(row):
    renamed = {RENAMED.get(key, key): value for key, value in row.items()}
    keys = {"gpu": "H100"} | {key: value for key, value in renamed.items() if key in ModelConfig.model_fields}
    total = int(row["gpu_total_gib"] * GIB) if "gpu_total_gib" in row else None
    return estimate(**keys, gpu_memory=total, engine_version=row.get("vllm_version"))


def error(predicted_bytes, measured_gib):
    return abs(predicted_bytes / GIB / measured_gib - 1)


def test_weights_match(start_ups):
    assert mean(error(got.weights_bytes, row["weights_gib"]) for row, got in start_ups if "weights_gib" in row) < 0.006


def test_the_cache_matches_and_a_modest_margin_covers_its_error(start_ups):
    stated = {"gpu", "vllm_version", "gpu_memory_utilization", "kv_cache_gib"}
    caches = [(row["kv_cache_gib"], got) for row, got in start_ups if stated <= row.keys() and row["kv_cache_gib"] > 0]
    assert median(error(got.kv_cache_bytes, real) for real, got in caches) < 0.01
    assert mean(got.kv_cache_bytes - got.margin_bytes > real * GIB for real, got in caches) <= 0.05
    assert median(got.margin_bytes for _, got in caches) <= GIB
