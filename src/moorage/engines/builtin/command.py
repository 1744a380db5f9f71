"""The command that runs a replica on the built-in engine."""

from moorage.engines.devices import gpu_variables
from moorage.engines.flags import words_for
from moorage.engines.protocol import Command, Site
from moorage.spec.config import ModelConfig
from moorage.spec.plan import Replica


def builtin_command(replica: Replica, model: ModelConfig, site: Site) -> Command:
    options = {
        "model": site.model,
        "served_model_name": replica.model,
        "host": site.host,
        "port": site.port,
        "device": "cuda" if site.gpus else "cpu",
        "dtype": replica.dtype,
        "runner": replica.runner,
        "tensor_parallel_size": replica.tensor_parallel_size,
        "max_model_len": replica.max_model_len,
        "max_num_seqs": replica.max_num_seqs,
        "max_num_batched_tokens": replica.max_num_batched_tokens,
        "kv_cache_bytes": min(rank.kv_cache_bytes for rank in replica.ranks),
        "memory_bytes": min(rank.budget_bytes for rank in replica.ranks),
        "tokenizer": site.tokenizer,
        "chat_template": site.chat_template,
        "hf_overrides": model.hf_overrides or None,
        "trust_remote_code": model.trust_remote_code or None,
        "load_format": "dummy" if site.dummy_weights else None,
    }
    env = gpu_variables(site.gpus, by_uuid=True) | ({"MOORAGE_ENGINE_KEY": site.key} if site.key else {})
    # -P keeps the working folder off the import path, where a stray tokenize.py would shadow a real module.
    return Command((site.program, "-P", "-m", "moorage.builtin", *words_for(options)), env)
