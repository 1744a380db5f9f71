import json
from dataclasses import replace

import pytest
from sizing.builders import AWQ, LLAMA_8B, MIXTURE, llama, memory, save, stages

from moorage.sizing.hub import read_model
from moorage.spec.config import ModelConfig
from moorage.spec.units import GIB, MIB

LAYER_VALUES = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
EMBEDDING_BYTES = 128256 * 4096 * 2
ROTARY_BYTES = 131072 * 128 * 2
NORM_BYTES = 65 * 4096 * 2


def weights(shape, **keys):
    """On a CPU, where no allocator rounds them."""
    return memory(shape, None, dtype="bfloat16", **keys).weights_bytes


def bits_per_weight(shape, **keys):
    return (weights(shape, **keys) - 2 * EMBEDDING_BYTES - ROTARY_BYTES - NORM_BYTES) * 8 / (32 * LAYER_VALUES)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def test_llama_8b_takes_what_vllm_logs_for_it():
    assert round(memory(llama()).weights_bytes / GIB, 2) == 14.99
    assert bits_per_weight(llama()) == 16


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [
        (AWQ, 4 + 20 / 128),
        (AWQ | {"group_size": 32}, 4 + 20 / 32),
        ({"quant_method": "GPTQ", "bits": 4, "group_size": 128}, 4 + 16 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False}, 8),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
        ({"quant_method": "fbgemm_fp8"}, 8),
        (compressed(num_bits=8, type="int", strategy="channel"), 8),
        (compressed(num_bits=4, type="int", group_size=128), 4 + 16 / 128),
        (compressed(num_bits=4, type="float", group_size=16), 4.5),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ({"load_in_8bit": True}, 8),
    ],
)
def test_a_quantized_weight_takes_its_bits_and_its_share_of_the_scales(scheme, bits):
    shape = llama(quantization_config=scheme)
    assert shape.known
    assert bits_per_weight(shape) == pytest.approx(bits, abs=0.01)


def test_nested_scales_stay_small_only_in_older_releases():
    shape = llama(quantization_config={"load_in_4bit": True, "bnb_4bit_use_double_quant": True})
    assert bits_per_weight(shape, version="0.7.3") == pytest.approx(4.127, abs=0.001)
    assert bits_per_weight(shape, version="0.11.0") == 4.5


@pytest.mark.parametrize(("method", "bits"), [("fp8", 8), ("fp8_per_block", 8), ("bitsandbytes", 4.5), ("awq", 16)])
def test_quantizing_while_loading_applies_only_methods_that_can(method, bits):
    assert bits_per_weight(llama(), quantization=method) == pytest.approx(bits, abs=0.01)


def test_mxfp4_packs_the_experts_alone():
    plain, packed = llama(**MIXTURE), llama(**MIXTURE, quantization_config={"quant_method": "mxfp4"})
    assert weights(plain) - weights(packed) == 32 * 64 * 3 * 768 * 4096 * (16 - 4.25) / 8


@pytest.mark.parametrize("skipped", ["self_attn", "model.layers.*.self_attn", r"re:.*self_attn\.[qkvo]_proj$"])
def test_modules_that_the_checkpoint_skips_keep_their_size(skipped):
    shape = llama(quantization_config={"quant_method": "fp8", "ignore": [skipped, "mlp.gate", "visual.mlp"]})
    assert bits_per_weight(shape) == pytest.approx(8 + 8 * 4096 * 10240 / LAYER_VALUES, abs=0.01)


def test_ranks_beyond_the_key_value_heads_hold_copies_of_them():
    copies = 32 * 2 * 128 * 4096 * 2 // 2
    divided = (32 * LAYER_VALUES * 2 + 2 * EMBEDDING_BYTES) // 16
    assert weights(llama(), tensor_parallel_size=16) == divided + copies + ROTARY_BYTES + NORM_BYTES


def test_newer_releases_waste_the_rest_of_every_large_block():
    shape = llama(
        hidden_size=1536, intermediate_size=8960, num_attention_heads=12, num_key_value_heads=2, vocab_size=64
    )
    older, newer = (memory(shape, version=version).weights_bytes for version in ("0.20.0", "0.21.0"))
    assert newer - older == 32 * ((54 - 52.5) + (28 - 26.25)) * MIB


def test_the_vocabulary_is_padded():
    assert weights(llama(vocab_size=32001)) == weights(llama(vocab_size=32064))


def test_a_tied_embedding_is_held_once_unless_the_stages_part_its_two_uses():
    tied = llama(tie_word_embeddings=True)
    assert weights(llama()) - weights(tied) == EMBEDDING_BYTES
    assert stages(tied, pipeline_parallel_size=2) == stages(llama(), pipeline_parallel_size=2)


def test_pooling_drops_the_output_layer():
    assert weights(llama()) - weights(llama(), runner="pooling") == EMBEDDING_BYTES


def test_uneven_stages_hold_their_own_layers():
    first, second, last = stages(llama(), None, dtype="bfloat16", pipeline_parallel_size=3)
    assert first.weights_bytes - second.weights_bytes == EMBEDDING_BYTES
    assert first.weights_bytes - last.weights_bytes == 2 * LAYER_VALUES + 4096 * 2


def test_expert_parallelism_gives_the_heaviest_rank_the_spare_expert():
    shape = llama(**MIXTURE | {"num_experts": 9})
    extra = weights(shape, tensor_parallel_size=2, enable_expert_parallel=True) - weights(shape, tensor_parallel_size=2)
    assert extra == 32 * 3 * 768 * 4096 * 2 // 2


def test_each_adapter_has_a_slot_of_the_largest_rank(tmp_path):
    adapters = {f"r{rank}": save(tmp_path / f"r{rank}", {"r": rank}, "adapter_config.json") for rank in (4, 24)}
    shape = read_model(ModelConfig(model=save(tmp_path / "base"), adapters=adapters))
    edges = 2 * (4096 + 4096) + 2 * (1024 + 4096) + 3 * (14336 + 4096)
    assert (shape.adapter_slots, shape.adapter_rank) == (2, 32)
    assert weights(shape) - weights(replace(shape, adapter_slots=0)) == 2 * 32 * edges * 32 * 2


def checkpoint(folder, sizes, name="model.safetensors"):
    header = json.dumps({key: {"dtype": "BF16", "data_offsets": [0, size]} for key, size in sizes.items()}).encode()
    save(folder, len(header).to_bytes(8, "little") + header, name)


def test_an_unknown_architecture_is_weighed_by_its_headers_and_keeps_a_wider_margin(tmp_path):
    model = ModelConfig(model=save(tmp_path, LLAMA_8B | {"model_type": "novel"}))
    guessed = read_model(model)
    layers = {f"model.layers.{index}.mixer.weight": 600 * MIB for index in range(33)}
    checkpoint(tmp_path, layers | {"model.embed.weight": 3 * GIB})
    weighed = read_model(model)
    assert not guessed.known
    assert weights(weighed) == 32 * 600 * MIB + 3 * GIB + ROTARY_BYTES
    assert memory(guessed).margin_bytes > memory(weighed).margin_bytes > memory(llama()).margin_bytes + GIB


def test_a_broken_or_partial_checkpoint_leaves_the_count_from_the_config(tmp_path):
    save(tmp_path / "broken", b"version https://git-lfs.github.com/spec/v1", "model.safetensors")
    sizes = {f"model.layers.{index}.weight": MIB for index in range(32)}
    checkpoint(tmp_path / "partial", sizes, "model-00001-of-00002.safetensors")
    for name in ("broken", "partial"):
        assert read_model(ModelConfig(model=save(tmp_path / name))) == llama()
