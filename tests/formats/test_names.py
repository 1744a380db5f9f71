"""`check` on flags, parsers and architectures that a release lacks."""

import pytest
from formats.builders import TINY, checked, faults, write

pytestmark = pytest.mark.usefixtures("offline")
SERVE = f"vllm serve {TINY}"
MODULE = "python -m vllm.entrypoints.openai.api_server"
RUN = "docker run --gpus all --ipc=host"


@pytest.mark.parametrize(
    ("release", "command", "found"),
    [
        ("0.13.0", f"{SERVE} --task=embed", {"flag-unknown"}),
        ("0.12.0", f"{SERVE} --task=generate", set()),
        (None, f"{SERVE} --task=generate", {"flag-unknown?"}),
        (None, f"{SERVE} --lora-path x", {"flag-unknown"}),
        ("0.99.0", f"{SERVE} --lora-path x", {"flag-unknown?"}),
        ("0.23.0", f"{SERVE} -language-model-only", {"flag-unknown"}),
        ("0.23.0", f"{SERVE} -revision main", {"flag-unknown"}),
        ("0.23.0", f"{SERVE} -rope-theta 1", {"flag-unknown"}),
        ("0.23.0", f"{SERVE} --tp 1", {"flag-unknown"}),
        ("0.23.0", f"{SERVE} --max-num 8", {"flag-unknown"}),
        ("0.23.0", f"{SERVE} --max_num_seq 8 -tp=1 -O3 -cc.mode=0 --seed -1 --$MORE", set()),
        ("0.23.0", f"{SERVE} --disable-access-log-for-endpoints /health --async-sched", set()),
        ("0.23.0", f"{SERVE} --omni --stage-configs-path x", set()),
        ("0.23.0", f"{SERVE} --enforce-eager=true", {"invalid-input"}),
        ("0.23.0", f"{SERVE} --enforce-eager true", {"invalid-input"}),
        ("0.11.0", f"{MODULE} --model {TINY} --enforce-eager true", {"invalid-input?"}),
        ("0.8.4", f"{SERVE} --enable-chunked-prefill true", set()),
        ("0.11.0", f"vllm serve --model {TINY}", {"flag-unknown"}),
        ("0.11.1", f"vllm serve --model {TINY}", set()),
        ("0.9.2", f"{MODULE} --model {TINY} --api-server-count 2", {"flag-unknown"}),
        ("0.9.2", f"{SERVE} --api-server-count 2", set()),
        ("0.9.2", f"{MODULE} {TINY}", {"invalid-input"}),
        ("0.9.2", f"python -m vllm.entrypoints.api_server --model {TINY} --log-level info", set()),
        ("0.23.0", f"{SERVE} --enable-auto-tool-choice --tool-call-parser hermez", {"flag-unknown"}),
        ("0.23.0", f"{SERVE} --tool-call-parser hermez", {"flag-unknown?"}),
        ("0.23.0", f"{SERVE} --enable-auto-tool-choice --tool-call-parser $PARSER", set()),
        ("0.23.0", f"{SERVE} --reasoning-parser ours --reasoning-parser-plugin $FILE", set()),
        ("0.8.3", SERVE, {"model-unsupported"}),
        ("0.8.3", f"{SERVE} --model-impl transformers", set()),
        (None, f"{RUN} vllm/vllm-openai:v0.11.0 --model {TINY}", set()),
        (None, f"{RUN} vllm/vllm-openai:v0.20.2 {TINY} --disable-log-requests", {"flag-unknown"}),
        (None, f"{RUN} vllm/vllm-openai:v0.17.0rc1 {TINY} --disable-log-requests", {"flag-unknown?"}),
        (None, f"{RUN} acme/vllm:v0.20.2 {TINY} --disable-log-requests", {"flag-unknown?"}),
        (None, f"{RUN} acme/server --model {TINY} --max-model-len 512 --its-own-flag", {"flag-unknown?"}),
        (None, f"pip install vllm==0.17.0rc1\n{SERVE} --disable-log-requests", {"flag-unknown?"}),
    ],
)
def test_flags_are_judged_as_they_were_written(release, command, found):
    assert faults(command, release=release) == found


def test_a_refusal_names_the_line_and_the_spelling_that_works():
    script = f"{SERVE} \\\n  --seed 1 \\\n  -language-model-only\n"
    [finding] = checked(script, release="0.23.0").findings
    assert (finding.location.line, finding.fixes[0].summary) == (3, "write --language-model-only, with two dashes")


def test_the_keys_of_a_config_file_are_flags_unless_they_are_false():
    write("swap-space: 4\ndisable-log-requests: false\nenforce_eager: true\n", "vllm.yaml")
    [finding] = checked(f"{SERVE} --config vllm.yaml", release="0.20.0").findings
    assert (finding.code, finding.location.file, finding.location.line) == ("flag-unknown", "vllm.yaml", 1)


def test_keyword_arguments_are_no_flags():
    def application(**kwargs):
        model = {"model_loading_config": {"model_id": "m", "model_source": TINY}, "engine_kwargs": kwargs}
        return {"applications": [{"import_path": "ray.serve.llm:build_openai_app", "args": {"llm_configs": [model]}}]}

    assert faults(application(tokens_only=False, _api_process_count=1, its_own=1), release="0.23.0") == set()
    assert faults(application(reasoning_parser="qwen_3"), release="0.23.0") == {"flag-unknown"}
