"""The steps of `make test-gpu` that a CPU can take, so that they work when someone brings a GPU."""

import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
from support.made_model import make_model
from support.serving import ROOT
from support.sharing import assert_as_planned, measure_two_engines, uninstalled_checkout, verify_two_engines

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def private_bytes(pids):
    return sum(each.rss - each.shared for each in (psutil.Process(pid).memory_info() for pid in pids))


@pytest.fixture
def models(tmp_path):
    make_model(tmp_path / "llama", layers=2, width=128, words=1000)
    return [{"model": str(tmp_path / "llama"), "engine": "builtin", "max_model_len": length} for length in (128, 256)]


@pytest.fixture
def checkout(tmp_path):
    found = uninstalled_checkout(tmp_path)
    return replace(found, env=found.env | NO_GPU)


def test_two_engines_under_load_keep_to_their_budgets_of_ram(checkout, models, tmp_path):
    for each in measure_two_engines(tmp_path, checkout, *models, private_bytes, clients=2):
        assert each.rank["weights_bytes"] < each.peak_bytes <= each.allowed_bytes
        assert each.replica["measured_kv_cache_tokens"] >= each.replica["kv_cache_tokens"]


def test_verify_measures_what_was_planned(checkout, models, tmp_path):
    assert_as_planned(verify_two_engines(tmp_path, checkout, *models))


def test_with_no_gpu_the_gpu_tests_say_so_and_fail():
    words = ["make", "test-gpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(words, cwd=ROOT, env=os.environ | NO_GPU, capture_output=True, text=True)
    assert done.returncode != 0
    assert "these tests need an NVIDIA GPU" in done.stdout + done.stderr
