"""Real engines on the GPU, against their plan."""

import pytest
from support.made_model import LONGEST, make_model
from support.sharing import assert_as_planned, measure_two_engines, verify_two_engines

from moorage.agent.nvml import read_gpus

SHARES = 0.25, 0.45
"""Of what is free."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An entry of moorage.yaml, with about 360 MiB of weights."""
    folder = tmp_path_factory.mktemp("llama")
    make_model(folder, layers=8, width=1024, words=32_000)
    return {"model": str(folder), "engine": "builtin", "max_model_len": LONGEST}


def test_two_engines_under_load_keep_to_their_shares_of_one_gpu(gpu, checkout, model, note, tmp_path):
    assert not gpu.card.exclusive, "this GPU's compute mode allows one process at a time"

    def bytes_in_use(pids):
        return next(each.used_bytes for each in read_gpus().gpus if each.uuid == gpu.uuid)

    free = 1 - gpu.used_bytes / gpu.card.total_bytes
    models = [model | {"gpu_memory_utilization": round(share * free, 3)} for share in SHARES]
    engines = measure_two_engines(tmp_path, checkout, *models, bytes_in_use, clients=32)

    for each in engines:
        name, tensors = each.replica["model"], each.rank["weights_bytes"] + each.rank["kv_cache_bytes"]
        allowed, tokens = each.allowed_bytes, each.replica["measured_kv_cache_tokens"]
        note(f"{name} engine: all that it holds", each.peak_bytes, allowed, "its budget and context")
        note(
            f"{name} engine: beside weights and cache",
            each.peak_bytes - tensors,
            allowed - tensors,
            "builtin/memory.py",
        )
        note(f"{name} engine: cache tokens", tokens, each.replica["kv_cache_tokens"], "the plan", tokens=True)
    for each, entry in zip(engines, models, strict=True):
        assert each.rank["budget_bytes"] <= entry["gpu_memory_utilization"] * gpu.card.total_bytes + 1
        assert each.peak_bytes <= each.allowed_bytes
        assert each.peak_bytes >= 0.98 * (each.rank["weights_bytes"] + each.rank["kv_cache_bytes"])
        assert each.replica["measured_kv_cache_tokens"] >= each.replica["kv_cache_tokens"]


def test_verify_measures_what_was_planned(checkout, model, note, tmp_path):
    report = verify_two_engines(tmp_path, checkout, model, model | {"max_model_len": LONGEST // 2})
    for each in report["replicas"]:
        for key, measured in each["measured"].items():
            if measured is not None:
                what = f"verify, {each['model']} engine: {key}"
                note(what, measured, each["planned"][key], "the plan", tokens=key == "kv_cache_tokens")
    assert_as_planned(report)
