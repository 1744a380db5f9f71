import pytest
from sizing.builders import ENCODER, HYBRID, LATENT, WINDOWED, llama, memory

from moorage.spec.units import GIB, KIB


def request_bytes(shape, length=4096, **keys):
    stage = memory(shape, max_model_len=length, **keys)
    return stage.cache_bytes_for(2) - stage.cache_bytes_for(1)


@pytest.mark.parametrize(
    ("keys", "kib"),
    [
        ({}, 128),
        ({"dtype": "float32"}, 256),
        ({"kv_cache_dtype": "fp8"}, 64),
        ({"tensor_parallel_size": 8}, 16),
        ({"tensor_parallel_size": 16}, 16),
        ({"engine": "builtin"}, 128),
    ],
)
def test_a_token_takes_a_key_and_a_value_for_each_head_and_layer(keys, kib):
    assert request_bytes(llama(), **keys) == 4096 * kib * KIB


def test_a_request_takes_whole_blocks():
    assert request_bytes(llama(), 17) == request_bytes(llama(), 32) == 2 * request_bytes(llama(), 16)


def test_latent_attention_caches_one_vector_that_ranks_do_not_divide():
    shape = llama(**LATENT)
    assert request_bytes(shape) == request_bytes(shape, tensor_parallel_size=8) == 4096 * 32 * 576 * 2
    assert request_bytes(shape, version="0.6.6") == 4096 * 32 * 32 * 320 * 2


def test_sliding_layers_hold_their_window_and_a_step_once_the_release_frees_the_rest():
    shape, page = llama(**WINDOWED), 16 * 4 * KIB
    window_pages = (1024 + 8192) // 16 + 1
    assert request_bytes(shape, 65536, version="0.19.0") == (6 * 4096 + 30 * window_pages) * page
    assert request_bytes(shape, 65536, version="0.8.5") == 36 * 4096 * page


def test_groups_of_layers_are_padded_to_equal_size():
    shape = llama(**WINDOWED | {"num_hidden_layers": 62})
    assert request_bytes(shape, version="0.19.0") == (10 * 256 + 60 * 257) * 16 * 4 * KIB


def test_a_window_that_is_switched_off_is_ignored():
    assert request_bytes(llama(model_type="qwen2", sliding_window=128), 65536) == request_bytes(llama(), 65536)


def test_recurrent_layers_hold_one_state_however_long_the_request():
    shape, page = llama(**HYBRID), 272 * 4 * KIB
    assert request_bytes(shape, 272, version="0.19.0") == (8 + 24) * page
    assert request_bytes(shape, 27200, version="0.19.0") == (800 + 24) * page


def test_an_encoder_keeps_no_cache():
    stage = memory(llama(**ENCODER))
    assert (stage.cache_bytes_for(8), stage.tokens_in(GIB)) == (0, 0)


@pytest.mark.parametrize("engine", ["vllm", "builtin"])
@pytest.mark.parametrize("changes", [{}, LATENT, WINDOWED, HYBRID])
def test_the_cache_for_some_requests_holds_their_tokens_and_no_byte_is_spare(changes, engine):
    stage = memory(llama(**changes), engine=engine, max_model_len=30001)
    assert stage.tokens_in(stage.cache_bytes_for(5)) == 5 * 30001
    assert stage.tokens_in(stage.cache_bytes_for(5) - 1) < 5 * 30001
    assert stage.tokens_in(-GIB) == 0
