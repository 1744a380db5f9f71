import json

import pytest
from support.serving import moorage

from moorage.engines.causes import find_cause
from moorage.engines.metrics import read_metrics

ECHO = (
    "(APIServer pid=7) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
)


def from_engine_core(text):
    return f"\x1b[1;36m(EngineCore_DP0 pid=81)\x1b[0;0m ERROR 03-02 10:11:12 [core.py:708] {text}"


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (
            "ValueError: Free memory on device cuda:0 (9.1/79.2 GiB) on startup is less than desired GPU",
            "gpu-overcommitted",
        ),
        (
            "ValueError: To serve at least one request (16.0 GiB KV cache is needed, which is larger than",
            "kv-cache-too-small",
        ),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 448.00 MiB.", "weights-do-not-fit"),
        ("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 7000", "ranks-share-gpu"),
        ("ValueError: Ray does not allocate any GPUs on the driver node.", "driver-without-gpu"),
        ("Total number of attention heads (64) must be divisible by tensor parallel size (6).", "heads-not-divisible"),
        ("Error while creating shared memory segment /dev/shm/nccl-Xy (size 9637888)", "shm-too-small"),
        ("RuntimeError: Gloo connectFullMesh failed with Connection refused", "nodes-cannot-connect"),
        ("RuntimeError: Failed to infer device type", "gpu-not-exposed"),
    ],
)
def test_the_root_cause_wins_over_the_errors_that_follow_from_it(line, code):
    log = [
        "INFO 03-02 10:11:00 [loader.py:1] loading",
        from_engine_core(line),
        "NCCL error: unhandled system error",
        ECHO,
    ]
    cause = find_cause(log)
    assert (cause.code, cause.line, cause.quote) == (code, 2, line)


def test_an_unknown_failure_gives_its_own_exception_and_not_the_echo():
    assert find_cause([from_engine_core("KeyError: 'rope_type'"), ECHO]).summary == "KeyError: 'rope_type'"


def test_advice_in_a_healthy_log_is_no_cause():
    assert find_cause(["WARNING 03-02 10:11:00 [x.py:1] if you see CUDA out of memory, lower the share"]) is None


def test_a_refused_request_is_no_cause():
    assert (
        find_cause([from_engine_core("vllm.exceptions.VLLMValidationError: bad prompt 'CUDA out of memory'")]) is None
    )


def test_doctor_names_the_cause_and_its_line(tmp_path):
    log = tmp_path / "engine.log"
    log.write_bytes(b"\xef\xbb\xbfloading \xff\r\nOSError: [Errno 98] Address already in use\r\n")
    done = moorage("doctor", log, "--json")
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["code"], finding["location"]["line"]) == (1, "port-unavailable", 2)
    assert moorage("doctor", tmp_path / "absent.log").returncode == 2


def test_an_older_release_gives_its_cache_in_blocks():
    assert (
        read_metrics('vllm:cache_config_info{block_size="16",num_gpu_blocks="100",x="None"} 1.0').cache_tokens == 1600
    )
