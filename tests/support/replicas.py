"""A planned replica, for tests that need no planner."""

from moorage.spec.plan import Rank, Replica


def replica(model="chat", index=0, places=(("a", 0),), size=50, **fields):
    on_gpu = places[0][1] is not None
    usual = {
        "engine": "vllm",
        "engine_version": "0.33.0",
        "revision": None,
        "runner": "generate",
        "dtype": "bfloat16",
        "tensor_parallel_size": len(places),
        "pipeline_parallel_size": 1,
        "layers_per_stage": (32,),
        "max_model_len": 4096,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 2048,
        "enforce_eager": False,
        "gpu_memory_utilization": 0.45 if on_gpu else None,
        "kv_cache_tokens": 8192,
        "ranks": tuple(Rank(node, gpu, size, 0, 0, size, 0, 0) for node, gpu in places),
    }
    return Replica(model=model, index=index, **usual | fields)
