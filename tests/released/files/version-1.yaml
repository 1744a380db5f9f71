# Every key of version 1. Never edit this file: it stands for what users have stored.
version: 1
placement: pack
survive: gpu
reserve: 512MiB
spare: keep
engines: {vllm: {command: /opt/vllm/bin/vllm}}
nodes:
  big-0: {env: {NCCL_DEBUG: WARN}, exclude_gpus: [7], drain: true}
models:
  chat:
    model: org/name
    revision: v2
    tokenizer: org/other
    trust_remote_code: true
    hf_overrides: {max_position_embeddings: 65536}
    adapters: {sql: org/adapter}
    replicas: {min: 0, max: 4, target_requests: 24, up_after: 10s, down_after: 2m}
    gpu: [H100, A100]
    max_model_len: 32K
    concurrency: 8
    tensor_parallel_size: 2
    pipeline_parallel_size: 3
    enable_expert_parallel: true
    gpu_memory_utilization: 0.45
    dtype: bfloat16
    quantization: fp8
    kv_cache_dtype: fp8
    max_num_seqs: 64
    max_num_batched_tokens: 4k
    enforce_eager: true
    extra_memory: 2GiB
    engine: vllm
    runner: generate
    env: {VLLM_LOGGING_LEVEL: DEBUG}
    engine_args: {seed: 7}
    timeouts: {download: 1h, start: 10m, stall: 45s, drain: 1m, queue: 20s}
    aliases: [gpt]
    chat_template: "{{ messages }}"
    defaults: {stop: [END]}
    max_ongoing_requests: 32
    resume_streams: false
    priority: 2
  legacy:
    url: http://127.0.0.1:9000/v1
    api_key: not-a-real-key
