"""What engines measured, read from their logs and their metrics."""

import pytest
from support import vllm_texts as texts
from support.vllm_texts import info

from moorage.engines.registry import engine_at
from moorage.spec.measurement import Measurement, Metrics
from moorage.spec.units import GIB

VLLM = engine_at("vllm")


def gib(size):
    return round(size * GIB)


def read(*lines):
    return VLLM.parse_log("\n".join(lines).split("\n"))


@pytest.mark.parametrize(
    "usage",
    [
        "15.0 GiB for weight, 1.25 GiB for peak activation, 0.5 GiB for non-torch memory, and 0.4 GiB for CUDAGraph",
        "15.5 GiB for consumed memory (weights + non-torch), 1.25 GiB for peak activation, and 0.4 GiB for CUDAGraph",
    ],
)
def test_every_figure_of_a_start_is_read(usage):
    assert read(
        info("Model loading took 15.0 GiB memory and 3.210000 seconds"),
        texts.cache(55.5, 454_656, 8192),
        info("CUDA graph pool memory: 0.4 GiB (actual), 0.6 GiB (estimated), difference: 0.2 GiB (50.0%)."),
        info(
            f"Free memory on device (78.68/79.19 GiB) on startup. Desired GPU memory ... Actual usage is {usage} memory"
        ),
    ) == Measurement(
        weights_bytes=gib(15),
        kv_cache_bytes=gib(55.5),
        kv_cache_tokens=454_656,
        activation_bytes=gib(1.25),
        non_torch_bytes=gib(0.5),
        graph_bytes=gib(0.4),
        estimated_graph_bytes=gib(0.6),
        total_bytes=gib(79.19),
        free_at_start_bytes=gib(78.68),
    )


def test_a_cache_that_is_sized_after_warming_up_replaces_the_estimate():
    lines = [
        info("Available KV cache memory: 50.0 GiB"),
        info(
            "Memory after warmup: 58.0 GiB free, 0.5 GiB committed to the KV cache, 1.5 GiB kept for transient "
            "activations (1.5 GiB allocated at peak, 0.2 GiB of torch reservation growth); 28672 KV cache blocks "
            "(56.0 GiB) fit within the requested 79.19 GiB."
        ),
        info("Extended KV cache to 28160 blocks (55.00 GiB)."),
    ]
    assert [read(*lines[:count]).kv_cache_bytes for count in (1, 2, 3)] == [gib(50), gib(56), gib(55)]
    assert (read(*lines).free_after_warmup_bytes, read(*lines).activation_bytes) == (gib(58), gib(1.5))


def test_the_worst_rank_of_the_first_stage_counts():
    ranks = {"Worker_PP0_TP0": (7.0, 30.0), "Worker_PP0_TP1": (7.5, 29.0), "Worker_PP1_TP0": (20.0, 10.0)}
    lines = [
        "\x1b[1;36m" + info(text, rank)
        for rank, (weights, cache) in ranks.items()
        for text in (f"Model loading took {weights} GiB and 1.0 seconds", f"Available KV cache memory: {cache} GiB")
    ]
    assert read(*lines) == Measurement(gib(7.5), gib(29))


def test_the_tokens_of_a_windowed_model_follow_its_concurrency():
    counted, held = "GPU KV cache size: 40,000 tokens", "Maximum concurrency for 32,768 tokens per request: 4.50x"
    assert read(info(counted), info(held)).kv_cache_tokens == 147_456


def test_only_the_last_start_in_a_log_counts():
    start = info("Initializing a V1 LLM engine (v0.33.0) with config: model='m'")
    assert read(start, texts.cache(1, 1024, 512), start, texts.cache(2, 2048, 512)).kv_cache_tokens == 2048


def test_a_failure_keeps_the_figures_that_came_before_it():
    failure = read(info("Model loading took 70.0 GiB and 9.0 seconds"), texts.too_long(8192, 4.0, 2.5, 5120))
    assert failure.measured == Measurement(gib(70), gib(2.5))


def test_samples_are_read_with_timestamps_and_added_over_engines():
    page = """# HELP vllm:prompt_tokens_total Tokens.
# TYPE vllm:prompt_tokens_total counter
vllm:prompt_tokens_total{engine="0",model_name="a } \\"b\\""} 1e3 1700000000000
vllm:prompt_tokens_total{engine="1"} 24\r
vllm:prompt_tokens_total_by_source{engine="0"} 99
vllm:generation_tokens_total 7 1700000000000
vllm:kv_cache_usage_perc{engine="0"} 0.5
vllm:kv_cache_usage_perc{engine="1"} 1.0
vllm:cache_config_info{kv_cache_size_tokens="4096"} 1.0 1700000000000"""
    assert VLLM.parse_metrics(page) == Metrics(1024, 7, 0.75, 4096)


@pytest.mark.parametrize("rest", [" None", " NaN", " +Inf", " ", " " + "9" * 400, '{a="1"}', '{a="1} 1', "{a} 1"])
def test_a_malformed_sample_is_left_out(rest):
    page = f"vllm:kv_cache_usage_perc{rest}\nvllm:prompt_tokens_total{rest}\nvllm:generation_tokens_total 3\n"
    assert VLLM.parse_metrics(page) == Metrics(generation_tokens=3)


def test_an_older_release_gives_its_cache_in_blocks():
    page = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="100",kv_cache_size_tokens="None"} 1.0'
    assert VLLM.parse_metrics(page).cache_tokens == 1600
