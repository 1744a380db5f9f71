"""Tensor parallelism, over gloo."""

import psutil
import pytest
from builtin.launching import MIB, SMOL, Engine, folder_of
from builtin.references import save_tiny_model
from support.serving import wait_for


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


@pytest.fixture(scope="module")
def three_ranks():
    with Engine(folder_of(SMOL), tensor_parallel_size=3, kv_cache_bytes=32 * MIB) as engine:
        yield engine.ready()


def test_three_ranks_answer_as_one(three_ranks, smol):
    prompts = ["The harbour at dawn was", "1, 2, 3, 4, 5,"]
    for sampling in ({"temperature": 0, "stop": "7"}, {"temperature": 1, "seed": 5}):
        split, whole = (engine.complete(prompts, max_tokens=8, **sampling) for engine in (three_ranks, smol))
        assert (split.choices, split.usage) == (whole.choices, whole.usage)


def test_each_rank_caches_a_third_of_the_heads(three_ranks, smol):
    assert three_ranks.send("/metrics")[1].splitlines()[-1] == smol.send("/metrics")[1].splitlines()[-1]


def test_ranks_listen_only_on_loopback(three_ranks):
    ranks = [psutil.Process(three_ranks.process.pid), *three_ranks.followers]
    sockets = [entry for rank in ranks for entry in rank.net_connections() if entry.status == psutil.CONN_LISTEN]
    assert len(ranks) == 3
    assert {entry.laddr.ip for entry in sockets} <= {"127.0.0.1", "::1"}


def test_a_dead_rank_ends_the_engine(three_ranks):
    followers = three_ranks.followers
    followers[-1].kill()
    assert three_ranks.last_words().startswith("error: rank 2 was killed by signal 9")
    wait_for(lambda: are_gone(followers), timeout=3)


def test_no_rank_outlives_a_killed_server(tmp_path):
    with Engine(save_tiny_model(tmp_path), tensor_parallel_size=2) as engine:
        wait_for(lambda: engine.followers)
        followers = engine.followers
        engine.process.kill()
        wait_for(lambda: are_gone(followers), timeout=3)
