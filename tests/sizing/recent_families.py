"""Small configs of recent families, with the fields that their makers publish."""

_SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 65536,
}
_GEMMA4_TEXT = _SIZES | {
    "model_type": "gemma4_text",
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 1024,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_VISION = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "patch_size": 16} | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "position_embedding_size": 10240,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "use_bidirectional_attention": "vision"}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 256}
_SHARED_CACHES = {"num_kv_shared_layers": 6, "use_double_wide_mlp": True}
_LAYER_INPUTS = {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 32000}

GEMMA4 = {"model_type": "gemma4", "text_config": _GEMMA4_TEXT | _KEYS_AS_VALUES, "vision_config": _GEMMA4_VISION}
GEMMA4_MIXTURE = GEMMA4 | {"text_config": GEMMA4["text_config"] | _GEMMA4_EXPERTS}
GEMMA4_SMALL = GEMMA4 | {
    "text_config": _GEMMA4_TEXT | _SHARED_CACHES | _LAYER_INPUTS,
    "audio_config": {"hidden_size": 256, "num_hidden_layers": 6, "conv_kernel_size": 5, "output_proj_dims": 256},
}
GEMMA4_UNIFIED = {
    "model_type": "gemma4_unified",
    "text_config": GEMMA4["text_config"] | {"model_type": "gemma4_unified_text"},
    "vision_config": {"mm_embed_dim": 1024, "output_proj_dims": 1024, "mm_posemb_size": 1120, "patch_size": 16},
}

_QWEN_VISION = {"depth": 4, "hidden_size": 256, "intermediate_size": 512, "out_hidden_size": 1024, "patch_size": 16}
_DELTA_NETS = _SIZES | {
    "head_dim": 128,
    "full_attention_interval": 4,
    "linear_num_value_heads": 16,
    "linear_num_key_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
QWEN35 = {
    "model_type": "qwen3_5_moe",
    "text_config": _DELTA_NETS | {"model_type": "qwen3_5_moe_text"},
    "vision_config": _QWEN_VISION,
}
QWEN4 = {
    "model_type": "qwen4_exp",
    "text_config": _DELTA_NETS
    | {"model_type": "qwen4_exp_text", "ple_layer_ids": [2], "ngram_vocab_size_base": 200_000, "eos_token_id": 1}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
    "vision_config": _QWEN_VISION,
}

NEMOTRON = _SIZES | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M-M*-M-M*-",
    "head_dim": 128,
    "mamba_num_heads": 32,
    "mamba_head_dim": 80,
    "n_groups": 4,
    "ssm_state_size": 128,
    "conv_kernel": 4,
}
NEMOTRON_MIXTURE = NEMOTRON | {
    "hybrid_override_pattern": "MEMEM*EMEM*E",
    "n_routed_experts": 32,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 512,
    "moe_shared_expert_intermediate_size": 1536,
}

DEEPSEEK_V4 = _SIZES | {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 6,
    "intermediate_size": 512,
    "compress_ratios": [0, 0, 4, 128, 4, 128, 0],
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 256,
    "o_lora_rank": 256,
    "o_groups": 4,
    "index_head_dim": 128,
    "index_n_heads": 16,
    "sliding_window": 128,
    "hc_mult": 4,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
}

_SOUND = {"d_model": 512, "encoder_layers": 8, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048} | {
    "num_mel_bins": 80,
    "max_source_positions": 1500,
}
WHISPER = _SOUND | {
    "model_type": "whisper",
    "is_encoder_decoder": True,
    "num_hidden_layers": 8,
    "decoder_layers": 2,
    "decoder_attention_heads": 8,
    "decoder_ffn_dim": 2048,
    "max_target_positions": 448,
    "vocab_size": 51866,
}
OMNI = {
    "model_type": "qwen2_5_omni",
    "architectures": ["Qwen2_5OmniModel"],
    "thinker_config": {
        "text_config": _SIZES | {"model_type": "qwen2_5_omni_text", "num_hidden_layers": 48},
        "vision_config": _QWEN_VISION,
        "audio_config": _SOUND | {"output_dim": 1024},
    },
}
OMNI_MIXTURE = OMNI | {
    "model_type": "qwen3_omni_moe",
    "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
    "thinker_config": {
        "text_config": _SIZES
        | {"model_type": "qwen3_omni_moe_text", "num_experts": 64, "num_experts_per_tok": 4}
        | {"moe_intermediate_size": 512},
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [1, 2]},
        "audio_config": _SOUND | {"output_dim": 1024, "downsample_hidden_size": 480},
    },
}

RECENT = {
    "gemma4": GEMMA4,
    "gemma4 with experts": GEMMA4_MIXTURE,
    "gemma4 with shared caches, inputs for each layer and sound": GEMMA4_SMALL,
    "gemma4 with no encoders": GEMMA4_UNIFIED,
    "qwen3.5": QWEN35,
    "qwen4": QWEN4,
    "nemotron-h": NEMOTRON,
    "nemotron-h with experts": NEMOTRON_MIXTURE,
    "nemotron-h with latent experts": NEMOTRON_MIXTURE | {"moe_latent_size": 256},
    "deepseek v4": DEEPSEEK_V4,
    "whisper": WHISPER,
    "qwen2.5 omni": OMNI,
    "qwen3 omni": OMNI_MIXTURE,
}
