# Spellings that version 1 accepts. Never edit this file: it stands for what users have stored.
---
Version: '1'
placement: ' PACK '
survive:
reserve: 1.5 gb
nodes:
  7: {Exclude-GPUs: 0, drain: yes, env: {DEBUG: true, LEVEL: 3, RATIO: 1.50, EMPTY: ''}}
models:
  base: &base
    Model: org/name
    max-model-len: 8,192
    DType: Half
    replicas: '2'
    gpu: 4090
    revision: 1.10
    trust_remote_code: 'on'
    enforce-eager: no
    tokenizer: ~
  derived:
    <<: *base
    DType: auto
    max-model-len: AUTO
    kv_cache_dtype: auto
    runner: Pooling
    engine: vLLM
    quantization: AWQ
    max_num_seqs: 0x10
    max_num_batched_tokens: 2_048
    concurrency: 4.0
    gpu_memory_utilization: '.5'
    priority: -1
    timeouts: {start: 90, stall: 1.5 min, drain: 0, queue: 500ms}
    aliases: one, two
    engine_args: {--seed: 7, Block-Size: 16, compilation_config.mode: 0}
  3.5:
    url: ${STORED_URL}/v1/
    api_key: ${STORED_UNSET:-fallback}
    max_ongoing_requests: ${STORED_COUNT}
    aliases: [4, 2024-01-01]
    defaults: {stop: ['$${NAME}', $PLAIN, '${STORED_COUNT}'], temperature: 0, user: '007'}
...
