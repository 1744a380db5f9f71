import json

import pytest
from support import vllm_texts as texts
from support.serving import moorage

from moorage.engines.registry import engine_at
from moorage.spec.failure import WouldFit
from moorage.spec.units import GIB, MIB

find_failure = engine_at("vllm").parse_log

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
        ("ValueError: No valid attention backend found for cuda with AttentionSelectorConfig(", "gpu-unsupported"),
        ("ValueError: FP8 KV cache is not supported by the Triton attention backend on A100", "gpu-unsupported"),
        ("RuntimeError: UVA is not available", "gpu-unsupported"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'ninja'", "engine-missing"),
        ("RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist", "engine-missing"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC environment variable.", "engine-missing"),
        ("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable", "gpus-held-elsewhere"),
        ("KeyError: 'invalid tool call parser: hermez (chose from { hermes,mistral })'", "flag-unknown"),
    ],
)
def test_the_root_cause_wins_over_the_errors_that_follow_from_it(line, code):
    log = [
        "INFO 03-02 10:11:00 [loader.py:1] loading",
        from_engine_core(line),
        "NCCL error: unhandled system error",
        ECHO,
    ]
    cause = find_failure(log)
    assert (cause.code, cause.line, cause.quote) == (code, 2, line)


@pytest.mark.parametrize(
    ("log", "code", "fit", "advice"),
    [
        (
            texts.too_long(32768, needed=4.0, available=2.5, fits=20480),
            "kv-cache-too-small",
            WouldFit(max_model_len=20480, more_bytes=1536 * MIB),
            "lower max_model_len to 20480, or give each rank at least 1.5 GiB more memory",
        ),
        (
            texts.no_room(available=-2.0),
            "kv-cache-too-small",
            WouldFit(more_bytes=2 * GIB),
            "give each rank at least 2.0 GiB more memory",
        ),
        (texts.too_many_states(1024, 345), "state-slots-too-few", WouldFit(max_num_seqs=345), "max_num_seqs to 345"),
        (texts.share_not_free(40.0, 80.0), "gpu-overcommitted", WouldFit(gpu_memory_utilization=0.49), "to 0.49"),
        (texts.share_not_free(0.3, 80.0), "gpu-overcommitted", WouldFit(), "stop the other process"),
        (texts.item_too_large(2496, 2048), "batch-too-small", WouldFit(max_num_batched_tokens=2496), "tokens to 2496"),
        (
            texts.prompt_too_large(4096, 2048),
            "batch-too-small",
            WouldFit(max_model_len=2048, max_num_batched_tokens=4096),
            "raise max_num_batched_tokens to 4096, or lower max_model_len to 2048",
        ),
    ],
)
def test_an_error_says_what_would_fit(log, code, fit, advice):
    failure = find_failure([*log.split("\n"), ECHO])
    assert (failure.code, failure.would_fit) == (code, fit)
    assert advice in failure.advice


@pytest.mark.parametrize(
    ("symptom", "advice"),
    [
        ("TimeoutError: Timed out waiting for engine core processes to start.", "VLLM_ENGINE_READY_TIMEOUT_S"),
        ("ValueError: Invalid repository ID or local directory specified: 'org/name'.", "check the name"),
        ("Failed to load audio via soundfile: ImportError('Please install vllm[audio] for audio support')", "[audio]"),
    ],
)
def test_a_symptom_is_named_only_when_no_cause_is(symptom, advice):
    assert advice in find_failure([symptom]).advice
    assert find_failure([symptom, "OSError: Cannot access gated repo"]).code == "model-gated"


def test_an_unknown_failure_gives_its_own_exception_and_not_the_echo():
    assert find_failure([from_engine_core("KeyError: 'rope_type'"), ECHO]).summary == "KeyError: 'rope_type'"


def test_advice_in_a_healthy_log_is_no_cause():
    assert find_failure(["WARNING 03-02 10:11:00 [x.py:1] if you see CUDA out of memory, lower the share"]) is None


def test_a_refused_request_is_no_cause():
    assert (
        find_failure([from_engine_core("vllm.exceptions.VLLMValidationError: bad prompt 'CUDA out of memory'")]) is None
    )


def test_doctor_names_the_cause_and_its_line(tmp_path):
    log = tmp_path / "engine.log"
    log.write_bytes(b"\xef\xbb\xbfloading \xff\r\nOSError: [Errno 98] Address already in use\r\n")
    done = moorage("doctor", log, "--json")
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["code"], finding["location"]["line"]) == (1, "port-unavailable", 2)
    assert moorage("doctor", tmp_path / "absent.log").returncode == 2


@pytest.mark.parametrize(
    ("line", "code", "advice"),
    [
        (texts.too_many_states(1024, 345), "state-slots-too-few", "lower max_num_seqs to 345"),
        (
            "error: a KV cache of 69,632 bytes holds 240 tokens, fewer than one request of 256; lower max_model_len",
            "kv-cache-too-small",
            "lower max_model_len to 240",
        ),
        (
            "error: out of memory: the model holds 900 MiB and its cache needs 222 MiB, of a budget of 1,024 MiB",
            "weights-do-not-fit",
            "give each rank at least 100 MiB more memory",
        ),
    ],
)
def test_doctor_reads_the_log_of_any_engine(tmp_path, line, code, advice):
    (log := tmp_path / "engine.log").write_text(f"{line}\n{ECHO}\n")
    [finding] = json.loads(moorage("doctor", log, "--json").stdout)["findings"]
    assert (finding["code"], finding["fixes"][0]["summary"]) == (code, advice)


def test_doctor_shows_a_logs_figures_and_takes_no_advice_for_a_cause(tmp_path):
    advice = "WARNING 03-02 10:11:00 [x.py:1] if you see CUDA out of memory, lower the share"
    (log := tmp_path / "engine.log").write_text(f"{advice}\n")
    assert moorage("doctor", log).returncode == 0
    log.write_text(f"{advice}\nKeyError: 'rope_type'\n")
    assert "error[replica-failed]: KeyError" in moorage("doctor", log).stdout
    log.write_text(f"{advice}\n{texts.cache(5.5, 45_056, 4096)}\n")
    done = moorage("doctor", log)
    assert done.returncode == 0
    assert "5.5 GiB" in done.stdout
    assert json.loads(moorage("doctor", log, "--json").stdout)["measured"]["kv_cache_tokens"] == 45_056
