"""The verdict on a plan that has been started, from the plan and the measurements alone."""

from dataclasses import replace

import pytest
from support.planning import LARGE, SMALL, cluster, codes, config, model, patches

from moorage.app.planning import read_shapes
from moorage.planning.planner import make_plan
from moorage.planning.problem import Problem
from moorage.planning.promises import StartOutcome, planned, promised
from moorage.planning.verification import judge
from moorage.spec.cluster import Cluster
from moorage.spec.failure import Failure, WouldFit
from moorage.spec.findings import Code
from moorage.spec.installation import Installation
from moorage.spec.measurement import Measurement
from moorage.spec.units import GIB


class Planned:
    def __init__(self, entry, gpus="H100"):
        file = config({"chat": entry})
        nodes = (replace(node, installations={"vllm": Installation("0.33.0")}) for node in cluster(gpus).nodes)
        self.problem = Problem(file, Cluster(tuple(nodes)), read_shapes(file))
        self.plan = make_plan(self.problem)
        [self.replica] = self.plan.replicas

    def given(self, measured, failure=None, *, rehearsed=False):
        outcome = StartOutcome(self.replica, failure is None, measured, failure)
        return judge(self.problem, self.plan.findings, [outcome], rehearsed=rehearsed)


@pytest.mark.parametrize("key", ["kv_cache_bytes", "kv_cache_tokens"])
def test_the_margin_may_be_lost_and_no_more(key):
    chat = Planned(model(SMALL, max_model_len=8192))
    promise = promised(chat.replica)
    assert getattr(promise, key) < getattr(planned(chat.replica), key)
    assert chat.given(promise).verdict == "runs"
    assert chat.given(replace(promise, **{key: int(getattr(promise, key) * 0.999)})).verdict == "fails"


def test_a_pipeline_is_judged_by_its_tokens():
    chat = Planned(model(LARGE, tp=1, pp=4, max_model_len=8192), "4xH100")
    tokens = chat.replica.kv_cache_tokens
    assert chat.given(Measurement(kv_cache_bytes=GIB, kv_cache_tokens=tokens)).verdict == "runs"
    assert chat.given(Measurement(kv_cache_bytes=70 * GIB, kv_cache_tokens=tokens // 2)).verdict == "fails"


def test_a_cache_that_was_not_measured_is_at_risk():
    verification = Planned(model(SMALL)).given(Measurement())
    assert (verification.verdict, codes(verification)) == ("at-risk", ["memory-not-modelled"])


def test_a_measurement_settles_a_guess_and_a_rehearsal_does_not():
    chat = Planned(model(SMALL, engine_args={"speculative_config": {"method": "ngram"}}))
    assert chat.plan.verdict == "at-risk"
    assert chat.given(planned(chat.replica)).verdict == "runs"
    assert chat.given(planned(chat.replica), rehearsed=True).verdict == "at-risk"


def test_when_no_more_memory_is_to_be_had_the_patch_shortens_requests():
    chat = Planned(model(SMALL, max_model_len=32768, concurrency=1), "L4")
    failure = Failure(Code.KV_CACHE_TOO_SMALL, "too small", would_fit=WouldFit(max_model_len=16384, more_bytes=2 * GIB))
    [patch] = patches(chat.given(Measurement(kv_cache_bytes=2 * GIB), failure))
    assert patch["models"]["chat"].keys() == {"max_model_len", "extra_memory"}
    [replica] = make_plan(replace(chat.problem, config=chat.problem.config.patched(patch))).replicas
    assert replica.max_model_len <= 16384
    assert patches(chat.given(Measurement(kv_cache_bytes=2 * GIB), failure, rehearsed=True)) == []
