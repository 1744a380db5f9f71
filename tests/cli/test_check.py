import json

import pytest
from support.serving import EXAMPLE_MODELS, moorage

from moorage.cli.main import main

MODEL = "meta-llama/Llama-3.1-8B-Instruct"


@pytest.fixture(autouse=True)
def example_models(monkeypatch):
    monkeypatch.setenv("MOORAGE_MODEL_PATH", str(EXAMPLE_MODELS))
    monkeypatch.setenv("COLUMNS", "200")


@pytest.fixture
def answer(capsys):
    def run(*words):
        return main(["check", "--json", *map(str, words)]), json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "start here.sh"
    path.write_text(f"#!/bin/sh\nvllm serve {MODEL} \\\n  --tensor-parallel-size 2\n")
    return path


def test_a_file_that_runs_exits_0(answer, script):
    assert answer(script, "--gpus", "2xH100", "--engine_version", "0.11.0") == (
        0,
        {"verdict": "runs", "findings": [], "skipped": []},
    )


def test_a_file_that_cannot_run_exits_1_at_its_line(answer, script):
    code, got = answer(script, "--gpus", "H100", "--nodes", "2", "--engine-version", "0.20.0")
    [finding] = got["findings"]
    assert (code, got["verdict"], finding["code"]) == (1, "fails", "too-few-gpus")
    assert finding["location"] == {"file": str(script), "line": 3, "path": "--tensor-parallel-size"}
    assert {fix["patch"] for fix in finding["fixes"]} == {None}


@pytest.mark.parametrize(
    "command",
    [
        ["vllm", "serve", MODEL, "--tensor_parallel_size=2"],
        ["CUDA_VISIBLE_DEVICES=0,1", "vllm", "serve", MODEL, "-tp", "2"],
        [f"vllm serve {MODEL} -tp 2"],
        ["docker", "run", "--gpus", "all", "--ipc=host", "vllm/vllm-openai", MODEL, "-tp", "2"],
    ],
)
def test_a_command_follows_two_dashes(answer, command):
    assert [answer("--gpus", gpus, "--", *command)[0] for gpus in ("2xH100", "H100")] == [0, 1]


def test_a_script_takes_arguments(answer, tmp_path):
    (tmp_path / "start.sh").write_text('vllm serve "$1" -tp "$2"')
    assert answer("--", "bash", tmp_path / "start.sh", MODEL, 3)[1]["findings"][0]["code"] == "heads-not-divisible"


def test_a_folder_is_given_its_model(answer):
    command = ("--gpus", "T4", "--", "vllm", "serve", "/models/chat")
    assert answer(*command)[0] == 2
    assert answer("--folder", f"/models/chat={MODEL}", *command)[1]["findings"][0]["code"] == "weights-do-not-fit"


@pytest.mark.parametrize(
    "words", [[], ["missing.yaml"], ["--", "ls", "-l"], ["x.sh", "--folder", "x"], ["x.sh", "--nodes", "2"]]
)
def test_bad_input_exits_2_with_a_finding(answer, words):
    code, got = answer(*words)
    assert (code, got["verdict"], len(got["findings"])) == (2, "fails", 1)


def test_the_terminal_says_what_was_not_checked_and_keeps_names_as_text():
    done = moorage("check", "--", "vllm", "serve", MODEL, "-tp", "3", "--served-model-name", "[red]a\x1b")
    assert done.returncode == 1
    for part in (
        "error[heads-not-divisible]: [red]a\\x1b",
        "fix: set --tensor-parallel-size",
        "not checked:",
        "--gpus",
    ):
        assert part in done.stdout
