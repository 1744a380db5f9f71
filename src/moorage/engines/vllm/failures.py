"""vLLM's own error texts, and what they say would fit."""

import math
import re

from moorage.engines.failures import Cause, Texts
from moorage.spec.failure import WouldFit
from moorage.spec.findings import Code
from moorage.spec.units import GIB

SIZE = r"(-?\d{1,9}(?:\.\d{1,18})?)"
"""In GiB, which vLLM rounds to hundredths."""
ROUNDING_GIB = 0.01


def _count(before: str, line: str) -> int | None:
    found = re.search(before + r"(\d{1,18})", line)
    return (int(found[1]) or None) if found else None


def _share_that_is_free(line: str) -> WouldFit:
    found = re.search(rf"\({SIZE}/{SIZE} GiB\) on startup is less than desired", line)
    free, total = map(float, found.groups()) if found else (0, 0)
    share = math.floor(100 * (free - ROUNDING_GIB) / total) / 100 if total > 0 else 0
    return WouldFit(gpu_memory_utilization=share if 0 < share <= 1 else None)


def _shorter_or_more(line: str) -> WouldFit:
    sizes = re.search(rf"\({SIZE} GiB KV cache is needed, [\w ]+\({SIZE} GiB\)", line)
    return WouldFit(
        max_model_len=_count(r"(?:estimated maximum model length is |can be stored in KV cache \()", line),
        more_bytes=round(max(float(sizes[1]) - float(sizes[2]), ROUNDING_GIB) * GIB) if sizes else None,
    )


def _whole_prompt(line: str) -> WouldFit:
    return WouldFit(
        max_num_batched_tokens=_count(r"max_model_len \(", line),
        max_model_len=_count(r"max_num_batched_tokens \(", line),
    )


_CAUSES = (
    Cause(
        r"Ray does not allocate any GPUs on the driver node|Current node has no GPU available",
        Code.DRIVER_WITHOUT_GPU,
        "vLLM's first rank runs on a node where Ray gave it no GPU",
        "start vLLM on a node that has GPUs, and do not reserve them for anything else",
    ),
    Cause(
        r"Free memory on device .*is less than (desired|the engine's budget)",
        Code.GPU_OVERCOMMITTED,
        "less of the GPU is free than the engine's share",
        "stop the other process on the GPU, or lower gpu_memory_utilization",
        _share_that_is_free,
    ),
    Cause(
        r"Error in memory profiling",
        Code.GPU_OVERCOMMITTED,
        "another process changed its use of the GPU while the engine measured it",
        "start the engines of a GPU one at a time",
    ),
    Cause(
        r"KV cache is needed, which is larger|larger than the maximum number of tokens that can be stored"
        r"|No available memory for the cache blocks",
        Code.KV_CACHE_TOO_SMALL,
        "the cache cannot hold one request of max_model_len",
        "lower max_model_len, or give the model a larger share or more GPUs",
        _shorter_or_more,
    ),
    Cause(
        r"exceeds available Mamba cache blocks",
        Code.STATE_SLOTS_TOO_FEW,
        "the cache has fewer blocks than max_num_seqs, and each sequence needs one for its recurrent state",
        "lower max_num_seqs, or give the model a larger share",
        lambda line: WouldFit(max_num_seqs=_count(r"Mamba cache blocks \(", line)),
    ),
    Cause(
        r"max_tokens_per_mm_item \(\d+\) is larger than max_num_batched_tokens",
        Code.BATCH_TOO_SMALL,
        "a step cannot hold one image, video or sound",
        "raise max_num_batched_tokens",
        lambda line: WouldFit(max_num_batched_tokens=_count(r"max_tokens_per_mm_item \(", line)),
    ),
    Cause(
        r"max_num_batched_tokens \(\d+\) is smaller than max_model_len",
        Code.BATCH_TOO_SMALL,
        "a step cannot hold a whole prompt, and this model cannot read one in pieces",
        "raise max_num_batched_tokens, or lower max_model_len",
        _whole_prompt,
    ),
    Cause(
        r"[Oo]ut of memory (occurred when|while) warming up",
        Code.WEIGHTS_DO_NOT_FIT,
        "the GPU ran out of memory in a trial run with max_num_seqs requests",
        "lower max_num_seqs, or set extra_memory in moorage.yaml",
    ),
    Cause(
        r"is greater than the derived max_model_len",
        Code.CONTEXT_BEYOND_MODEL,
        "max_model_len is longer than the model's own context",
        "lower max_model_len",
    ),
    Cause(
        r"attention heads \(\d+\) must be divisible by tensor parallel size",
        Code.HEADS_NOT_DIVISIBLE,
        "the tensor parallel size does not divide the model's heads",
        "use a size that divides them, and pipeline stages for the other GPUs",
    ),
    Cause(
        r"size is not aligned with the quantized weight shape|not divisible by (weight quantization block|group_size)"
        r"|size_per_partition = \d+ is not divisible",
        Code.QUANTIZATION_NOT_DIVISIBLE,
        "the tensor parallel size splits the quantized weights inside a group",
        "use a smaller tensor_parallel_size",
    ),
    Cause(
        r"Bfloat16 is only supported on GPUs|does not support float16",
        Code.DTYPE_UNSUPPORTED,
        "the dtype does not suit this GPU or model",
        "leave dtype out, or set one that both support",
    ),
    Cause(
        r"quantization method \S+ is not supported for the current GPU"
        r"|Quantization scheme is not supported for the current|Quantization method specified in the model config",
        Code.QUANTIZATION_UNSUPPORTED,
        "the quantization does not suit this GPU or checkpoint",
        "use a checkpoint in another format, or a newer GPU",
    ),
    Cause(
        r"FP8 KV cache is not supported",
        Code.GPU_UNSUPPORTED,
        "this GPU cannot keep the cache in FP8",
        "leave out kv_cache_dtype, or use a newer GPU",
    ),
    Cause(
        r"No valid attention backend found",
        Code.GPU_UNSUPPORTED,
        "vLLM has no attention kernel for this model and these settings on this GPU",
        "leave out kv_cache_dtype and any choice of attention backend, or use a newer GPU",
    ),
    Cause(
        r"UVA is not available",
        Code.GPU_UNSUPPORTED,
        "vLLM needs pinned host memory, which is off here, as it is by default under WSL",
        "under WSL 2, set VLLM_WSL2_ENABLE_PIN_MEMORY=1 in env",
    ),
    Cause(
        r"Could not find nvcc",
        Code.ENGINE_MISSING,
        "FlashInfer compiles kernels as vLLM starts, and finds no nvcc",
        "install the CUDA toolkit and set CUDA_HOME; or set VLLM_USE_FLASHINFER_SAMPLER=0 in env",
    ),
    Cause(
        r"invalid (tool call|reasoning) parser|(Tool|Reasoning) parser '[^']*' not found",
        Code.FLAG_UNKNOWN,
        "this release of vLLM has no parser of that name",
        "set tool_call_parser or reasoning_parser to one that it has",
    ),
    Cause(
        r"is less than requested memory for kv",
        Code.HOST_MEMORY_TOO_SMALL,
        "the machine has too little free RAM for the cache",
        "raise the container's memory limit, or run fewer engines on the node",
    ),
    Cause(
        r"Failed to infer device type",
        Code.GPU_NOT_EXPOSED,
        "the engine sees no GPU",
        "run the container with --gpus, and check CUDA_VISIBLE_DEVICES",
    ),
    Cause(
        r"number of required \w+s exceeds|[Ww]orld size \(\d+\) is larger than the number of available"
        r"|Cannot provide a placement group",
        Code.TOO_FEW_GPUS,
        "the engine needs more GPUs than it can get",
        "lower the parallel sizes, or check that the GPUs are not reserved twice",
    ),
)
_SYMPTOMS = (
    Cause(
        r"Invalid repository ID or local directory|Cannot find any model weights",
        Code.MODEL_NOT_FOUND,
        "the model or its weights were not found",
        "check the name, and that the folder is on this node and complete",
    ),
    Cause(
        r"--trust-remote-code` flag",
        Code.REMOTE_CODE_NEEDED,
        "the model needs its own code to be run",
        "read that code, then set trust_remote_code: true",
    ),
    Cause(
        r"architectures \[.*\] are not supported",
        Code.ENGINE_LACKS_FEATURE,
        "this release of vLLM does not know the model",
        "upgrade vLLM",
    ),
    Cause(
        r"Please install vllm\[audio\]",
        Code.ENGINE_MISSING,
        "vLLM was installed without the packages that read sound",
        'pip install "vllm[audio]" in its environment',
    ),
    Cause(
        r"Timed out waiting for engine core",
        Code.REPLICA_FAILED,
        "vLLM stopped waiting for its own processes to start",
        "if they were only slow to load, raise VLLM_ENGINE_READY_TIMEOUT_S in env",
    ),
)
TEXTS = Texts(
    _CAUSES,
    _SYMPTOMS,
    # Advice in passing, and refused requests, which may quote a client.
    harmless=re.compile(r"\b(INFO|DEBUG|WARNING) \d\d-\d\d |VLLM(Validation|NotFound|UnprocessableEntity)Error"),
    echo=re.compile(r"See root cause above|initialization failed|EngineDeadError|EngineCore encountered an issue"),
)
