"""The cause of an engine's failure, read from its log."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from moorage.spec.findings import Code

MAX_QUOTED_CHARACTERS = 400


@dataclass(frozen=True)
class Cause:
    code: Code
    summary: str
    advice: str | None = None
    quote: str = ""
    """The line of the log that shows it."""
    line: int | None = None


# Root causes come first: one failure sets off others, and the last traceback is seldom the one to read.
_KNOWN: tuple[tuple[str, Code, str, str], ...] = (
    (
        r"Duplicate GPU detected",
        Code.RANKS_SHARE_GPU,
        "two ranks of one replica were given the same card",
        "give each rank a card of its own; Ray packs fractional bundles onto one",
    ),
    (
        r"Ray does not allocate any GPUs on the driver node|Current node has no GPU available",
        Code.DRIVER_WITHOUT_GPU,
        "vLLM's first rank runs on a node where Ray gave it no GPU",
        "start vLLM on a node that has GPUs, and do not reserve them for anything else",
    ),
    (
        r"cannot fit into any bundles",
        Code.WORKER_EXCEEDS_BUNDLE,
        "a worker asks Ray for more than its bundle holds",
        "make each bundle at least as large as the worker that goes in it",
    ),
    (
        r"number of required \w+s exceeds|[Ww]orld size \(\d+\) is larger than the number of available"
        r"|invalid device ordinal|No available node types can fulfill|Cannot provide a placement group",
        Code.TOO_FEW_GPUS,
        "the engine needs more GPUs than it can get",
        "lower the parallel sizes, or check that the cards are not reserved twice",
    ),
    (
        r"Free memory on device .*is less than desired",
        Code.GPU_OVERCOMMITTED,
        "less of the card is free than the engine's share",
        "stop the other process on the card, or lower gpu_memory_utilization",
    ),
    (
        r"Error in memory profiling",
        Code.GPU_OVERCOMMITTED,
        "another process changed its use of the card while the engine measured it",
        "start the engines of a card one at a time",
    ),
    (
        r"KV cache is needed, which is larger|larger than the maximum number of tokens that can be stored"
        r"|No available memory for the cache blocks",
        Code.KV_CACHE_TOO_SMALL,
        "the cache cannot hold one request of max_model_len",
        "lower max_model_len, or give the model a larger share or more cards",
    ),
    (
        r"CUDA out of memory|CUDA error: out of memory|Cuda failure (2 )?'out of memory'",
        Code.WEIGHTS_DO_NOT_FIT,
        "the card ran out of memory",
        "give the model more cards or a quantized checkpoint; in moorage.yaml, set extra_memory",
    ),
    (
        r"is greater than the derived max_model_len",
        Code.CONTEXT_BEYOND_MODEL,
        "max_model_len is longer than the model's own context",
        "lower max_model_len",
    ),
    (
        r"attention heads \(\d+\) must be divisible by tensor parallel size",
        Code.HEADS_NOT_DIVISIBLE,
        "the tensor parallel size does not divide the model's heads",
        "use a size that divides them, and pipeline stages for the other cards",
    ),
    (
        r"size is not aligned with the quantized weight shape|not divisible by (weight quantization block|group_size)"
        r"|size_per_partition = \d+ is not divisible",
        Code.QUANTIZATION_NOT_DIVISIBLE,
        "the tensor parallel size splits the quantized weights inside a group",
        "use a smaller tensor_parallel_size",
    ),
    (
        r"Bfloat16 is only supported on GPUs|does not support float16",
        Code.DTYPE_UNSUPPORTED,
        "the dtype does not suit this card or model",
        "leave dtype out, or set one that both support",
    ),
    (
        r"quantization method \S+ is not supported for the current GPU"
        r"|Quantization scheme is not supported for the current|Quantization method specified in the model config",
        Code.QUANTIZATION_UNSUPPORTED,
        "the quantization does not suit this card or checkpoint",
        "use a checkpoint in another format, or a newer card",
    ),
    (
        r"Error while creating shared memory segment|/dev/shm.*No space left|No space left.*/dev/shm|Bus error"
        r"|Insufficient space in /dev/shm",
        Code.SHM_TOO_SMALL,
        "/dev/shm is too small for the ranks to talk through",
        "give the container --shm-size 8g, or mount a Memory emptyDir at /dev/shm",
    ),
    (r"No space left on device", Code.DISK_FULL, "the disk is full", "free some space, or point HF_HOME elsewhere"),
    (
        r"Cannot allocate memory|can't allocate memory|node (was )?running low on memory|\bMemoryError"
        r"|is less than requested memory for kv",
        Code.HOST_MEMORY_TOO_SMALL,
        "the machine ran out of RAM",
        "raise the container's memory limit, or run fewer engines on the node",
    ),
    (
        r"Failed to infer device type|No CUDA GPUs are available|Found no NVIDIA driver|no CUDA-capable device"
        r"|libcuda\.so\.1: cannot open",
        Code.GPU_NOT_EXPOSED,
        "the engine sees no GPU",
        "run the container with --gpus, and check CUDA_VISIBLE_DEVICES",
    ),
    (
        r"driver version is insufficient|NVIDIA driver on your system is too old|[Dd]river/library version mismatch"
        r"|no kernel image is available|compiled with an unsupported toolchain",
        Code.DRIVER_MISMATCH,
        "the engine's CUDA build does not match the driver or the card",
        "update the driver (then reboot), or install an engine built for this CUDA release",
    ),
    (
        r"GatedRepoError|Cannot access gated repo",
        Code.MODEL_GATED,
        "the model is gated",
        "accept its licence on the hub, and set HF_TOKEN",
    ),
    (
        r"RepositoryNotFoundError|Invalid repository ID or local directory|Cannot find any model weights",
        Code.MODEL_NOT_FOUND,
        "the model or its weights were not found",
        "check the name, and that the folder is on this node and complete",
    ),
    (
        r"trust_remote_code=True|--trust-remote-code` flag",
        Code.REMOTE_CODE_NEEDED,
        "the model needs its own code to be run",
        "read that code, then set trust_remote_code: true",
    ),
    (
        r"architectures \[.*\] are not supported|does not recognize this architecture|error: unrecognized arguments",
        Code.ENGINE_LACKS_FEATURE,
        "this release of the engine does not know the model or an option",
        "check engine_args, or upgrade the engine",
    ),
    (r"[Aa]ddress already in use", Code.PORT_UNAVAILABLE, "a port is taken", "stop what holds it, or use another"),
    (
        r"Gloo connectFullMesh failed|client socket has timed out|socketStartConnect: Connect to .* failed"
        r"|Timed out after \d+ seconds waiting for clients|no socket interface found|Unable to find address for",
        Code.NODES_CANNOT_CONNECT,
        "the ranks cannot reach each other",
        "open all ports between the nodes, and name their interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME",
    ),
    (
        r"Failed to connect to GCS|Could not find any running Ray instance",
        Code.RAY_UNREACHABLE,
        "Ray's head does not answer",
        "check the address, and that RAY_AUTH_TOKEN is the cluster's",
    ),
    (
        r"Version mismatch: The cluster was started with",
        Code.NODE_MISMATCH,
        "the nodes run different releases of Ray or Python",
        "use one image or environment on every node",
    ),
    (
        r"NCCL error: unhandled (system|cuda) error|ncclSystemError|ncclUnhandledCudaError",
        Code.REPLICA_FAILED,
        "NCCL failed, most often for want of shared memory or peer access between the cards",
        "set NCCL_DEBUG=INFO in env to see which; try a larger /dev/shm, then NCCL_P2P_DISABLE=1",
    ),
)
_PATTERNS = [(re.compile(pattern), code, summary, advice) for pattern, code, summary, advice in _KNOWN]
_PREFIX = re.compile(r"^(\(\w[^)]{0,80}pid=\d+[^)]{0,80}\) |\[rank\d+\]: ?|[A-Z]+ [\d-]+ [\d:]+ \[[^\]]+\] )+")
_EXCEPTION = re.compile(r"^([\w.]*(Error|Exception)|(vllm[\w ]*: )?error): \S")
_ECHO = re.compile(r"See root cause above|initialization failed|EngineDeadError|EngineCore encountered an issue")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_HARMLESS = re.compile(r"\b(INFO|DEBUG|WARNING) \d\d-\d\d |VLLM(Validation|NotFound|UnprocessableEntity)Error")
"""Advice in passing, and refused requests, which may quote a client."""


def find_cause(log: Sequence[str]) -> Cause | None:
    """A known cause, else the last exception that is not a mere echo of another."""
    numbered = [(number, _COLOUR.sub("", line[:2000])) for number, line in enumerate(log, start=1)]
    lines = [(number, _PREFIX.sub("", line).strip()) for number, line in numbered if not _HARMLESS.search(line)]
    for pattern, code, summary, advice in _PATTERNS:
        for number, line in lines:
            if pattern.search(line):
                return Cause(code, summary, advice, line[:MAX_QUOTED_CHARACTERS], number)
    errors = [(number, line) for number, line in lines if _EXCEPTION.match(line)]
    for number, line in reversed([each for each in errors if not _ECHO.search(each[1])] or errors):
        return Cause(Code.REPLICA_FAILED, line.removeprefix("error: ")[:MAX_QUOTED_CHARACTERS], line=number)
    return None
