"""The command that runs one node's part of a replica on vLLM.

It always names vLLM's multiprocess executor, so vLLM never asks Ray for cards that we already hold.
"""

from typing import Any

from moorage.engines.flags import words_for
from moorage.engines.releases import READS_UUIDS, release_of
from moorage.engines.site import Command, Site, card_variables
from moorage.spec.config import ModelConfig
from moorage.spec.plan import Replica

_CPU_VARIABLES = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_CPU_WORDS = ("-cc.mode=1", "-cc.backend=eager")
"""No compiler at start-up. `--enforce-eager` would do that too, but on a CPU it crashes pipeline stages."""


def engine_options(replica: Replica, model: ModelConfig) -> dict[str, Any]:
    """The settings that are the same wherever the replica runs, under vLLM's names. None means left out."""
    on_gpu = replica.gpu_memory_utilization is not None
    return {
        "runner": replica.runner,
        "dtype": replica.dtype,
        "tensor_parallel_size": replica.tensor_parallel_size,
        "pipeline_parallel_size": replica.pipeline_parallel_size,
        "enable_expert_parallel": model.enable_expert_parallel or None,
        "gpu_memory_utilization": replica.gpu_memory_utilization,
        "kv_cache_memory_bytes": None if on_gpu else min(rank.kv_cache_bytes for rank in replica.ranks) or None,
        "max_model_len": replica.max_model_len,
        "max_num_seqs": replica.max_num_seqs,
        "max_num_batched_tokens": replica.max_num_batched_tokens,
        "enforce_eager": (replica.enforce_eager and on_gpu) or None,
        "quantization": model.quantization,
        "kv_cache_dtype": model.kv_cache_dtype,
        "hf_overrides": model.hf_overrides or None,
        "trust_remote_code": model.trust_remote_code or None,
        "enable_lora": bool(model.adapters) or None,
        "max_loras": len(model.adapters) or None,
        "max_lora_rank": replica.max_lora_rank,
    }


def stage_variables(replica: Replica) -> dict[str, str]:
    stages = replica.layers_per_stage
    return {"VLLM_PP_LAYER_PARTITION": ",".join(map(str, stages))} if len(stages) > 1 else {}


def vllm_command(replica: Replica, model: ModelConfig, site: Site) -> Command:
    options = {
        "served_model_name": replica.model,
        "host": site.host,
        "port": site.port,
        "tokenizer": site.tokenizer,
        "chat_template": site.chat_template,
        "lora_modules": [{"name": name, "path": path} for name, path in site.adapters.items()] or None,
        **engine_options(replica, model),
        "distributed_executor_backend": "mp" if len(replica.ranks) > 1 else None,
        "disable_uvicorn_access_log": True,
    }
    if group := site.group:
        options |= {
            "nnodes": group.nodes,
            "node_rank": group.node_rank,
            "master_addr": group.leader_address,
            "master_port": group.leader_port,
            "headless": group.headless or None,
        }
    on_cpu = replica.gpu_memory_utilization is None
    words = (*words_for(options), *(_CPU_WORDS if on_cpu else ()), *words_for(model.engine_args))
    env = {
        **card_variables(site.gpus, by_uuid=release_of(replica) >= READS_UUIDS),
        **stage_variables(replica),
        **(_CPU_VARIABLES if on_cpu else {}),
        **({"VLLM_API_KEY": site.key} if site.key else {}),
        "VLLM_HOST_IP": site.host,
        "VLLM_NO_USAGE_STATS": "1",
    }
    return Command((site.program, "serve", site.model, *words), env)
