"""Random configs on random GPUs and releases: what `plan` says will run, `check` and vLLM's own parser accept."""

import os
import random

import pytest
from ruamel.yaml import YAML
from sizing.builders import AWQ, ENCODER, HYBRID, LATENT, LLAMA_8B, MIXTURE, VISION, WINDOWED, save
from support.planning import cluster, config
from support.vllm import parsed_by

from moorage import check, export, plan

SEEDS = range(int(os.environ.get("MOORAGE_TEST_SEEDS", 150)))
PARSER_RELEASE = "0.33.0"
RELEASES = ("0.12.0", "0.17.1", "0.20.0", "0.22.1", "0.25.1", "0.28.0", *[PARSER_RELEASE] * 3, "0.34.0", "0.36.0")
GPUS = ("T4", "L4", "RTX 3090", "RTX 4090", "RTX 5090", "L40S", "A100-40GB", "A100-80GB", "H100", "B200", "GB10")
SMALLER = {"num_hidden_layers": 12, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
SHAPES = {
    "dense": {},
    "small": SMALLER,
    "awq": {"quantization_config": AWQ},
    "fp8": {"quantization_config": {"quant_method": "fp8"}, "intermediate_size": 64 * 171},
    "mixture": MIXTURE | SMALLER,
    "latent": LATENT,
    "sparse": LATENT | {"model_type": "deepseek_v32", "index_head_dim": 128, "index_n_heads": 64},
    "windowed": WINDOWED,
    "recurrent": HYBRID,
    "vision": VISION,
    "whole-images": VISION | {"model_type": "gemma3", "text_config": LLAMA_8B | WINDOWED, "mm_tokens_per_image": 2560},
    "encoder": ENCODER | SMALLER | {"max_position_embeddings": 8192},
}
KEYS = {
    "max_model_len": (1024, 4096, 8192),
    "max_num_seqs": (4, 64, 1024),
    "max_num_batched_tokens": (512, 2048, 16384),
    "concurrency": (2, 16),
    "tensor_parallel_size": (1, 2),
    "pipeline_parallel_size": (1, 2),
    "gpu_memory_utilization": (0.3, 0.45, 0.9, 0.98, 1),
    "enforce_eager": (True, False),
    "kv_cache_dtype": ("fp8",),
    "quantization": ("fp8",),
    "replicas": (2,),
    "tool_call_parser": ("hermes", "none"),
    "engine_args": ({"enable_prefix_caching": True}, {"enable-prefix-caching": "no"}, {"async_scheduling": True}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return [save(root / name, LLAMA_8B | changes) for name, changes in SHAPES.items()]


def problem(seed, folders):
    draw = random.Random(seed)
    models = {
        f"m{number}": {"model": draw.choice(folders)}
        | {key: draw.choice(values) for key, values in KEYS.items() if draw.random() < 0.12}
        for number in range(draw.choice((1, 1, 2, 3)))
    }
    gpus = ", ".join(f"{draw.choice((1, 1, 2, 4))} x {name}" for name in draw.sample(GPUS, draw.choice((1, 1, 2))))
    top = {"spare": draw.choice(("cache", "cache", "keep")), "placement": draw.choice(("spread", "pack"))}
    return config(models, **top), cluster(gpus), draw.choice(RELEASES)


@pytest.fixture(scope="module")
def exports(folders):
    """The seed, hardware, release and Compose file of every plan that says `runs`."""
    problems = ((seed, *problem(seed, folders)) for seed in SEEDS)
    return [
        (seed, hardware, release, export(deployment, "compose", hardware, engine_version=release).text)
        for seed, deployment, hardware, release in problems
        if plan(deployment, hardware, engine_version=release).verdict == "runs"
    ]


def test_check_says_that_every_export_runs(exports, tmp_path):
    assert len(exports) > len(SEEDS) / 3
    doubted = {}
    for seed, hardware, _, text in exports:
        (file := tmp_path / "compose.yaml").write_text(text)
        if (checked := check(file, hardware)).verdict != "runs":
            doubted[seed] = [finding.message for finding in checked.findings if finding.severity != "note"]
    assert doubted == {}


def test_vllm_parses_every_command_for_its_release(exports, vllm_command):
    files = (YAML(typ="safe").load(text) for _, _, release, text in exports if release == PARSER_RELEASE)
    commands = [["serve", *service["command"]] for file in files for service in file["services"].values()]
    assert len(parsed_by(vllm_command, commands)["parsed"]) == len(commands) > len(SEEDS) / 10
