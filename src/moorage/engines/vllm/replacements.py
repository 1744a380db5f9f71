"""What to write in place of a flag that vLLM has removed."""

_LEAVE_OUT = "remove it; nothing needs to take its place"


def _field_of(option: str, fields: dict[str, str]) -> dict[str, str]:
    return {flag: f"use {option}.{field}" for flag, field in fields.items()}


REPLACED_FLAGS = {
    "--task": "use --runner pooling for a model that embeds, scores or classifies, and nothing for one that generates",
    "--disable-log-requests": "remove it; requests are logged only with --enable-log-requests",
    "--enable-reasoning": "remove it; --reasoning-parser is enough",
    "--rope-scaling": "put it in --hf-overrides, as rope_parameters",
    "--rope-theta": "put it in --hf-overrides, in rope_parameters",
    "--worker-use-ray": "use --distributed-executor-backend ray",
    "--override-pooler-config": "use --pooler-config",
    "--cuda-graph-sizes": "use --cudagraph-capture-sizes",
    "--disable-mm-preprocessor-cache": "use --mm-processor-cache-gb 0",
    "--enable-multimodal-encoder-data-parallel": "use --mm-encoder-tp-mode data",
    "--log-config-file": "use --logging-config.pylogging_config_file",
    **_field_of(
        "--structured-outputs-config",
        {
            "--guided-decoding-backend": "backend",
            "--guided-decoding-disable-any-whitespace": "disable_any_whitespace",
            "--guided-decoding-disable-additional-properties": "disable_additional_properties",
        },
    ),
    **_field_of(
        "--speculative-config",
        {
            "--speculative-model": "model",
            "--num-speculative-tokens": "num_speculative_tokens",
            "--speculative-draft-tensor-parallel-size": "draft_tensor_parallel_size",
            "--ngram-prompt-lookup-max": "prompt_lookup_max",
            "--ngram-prompt-lookup-min": "prompt_lookup_min",
        },
    ),
    **_field_of("--eplb-config", {"--num-redundant-experts": "num_redundant_experts"}),
    **dict.fromkeys(
        (
            *("--swap-space", "--use-v2-block-manager", "--num-scheduler-steps", "--preemption-mode", "--device"),
            *("--max-seq-len-to-capture", "--disable-frontend-multiprocessing", "--engine-use-ray"),
        ),
        _LEAVE_OUT,
    ),
}
