"""A cache that overflows, and attention of other kinds, on tiny models that make hundreds of steps cheap."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from builtin.launching import Engine
from builtin.references import greedy_texts, save_tiny_model
from support.serving import wait_for

PAGE_BYTES = 16 * (2 * 2 * 2 * 8 * 4)


def random_prompts(count, shortest, longest):
    rng = random.Random(0)
    return [[rng.randrange(1000, 9000) for _ in range(rng.randint(shortest, longest))] for _ in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    generation = {"do_sample": True, "top_k": 1, "max_new_tokens": 5}
    return save_tiny_model(tmp_path_factory.mktemp("llama"), generation=generation)


@pytest.fixture(scope="module")
def cramped(folder):
    """Its cache holds exactly one request of the full length."""
    template = folder / "plain.jinja"
    template.write_text("\ufeff{{ messages[0].content }}{{ ending }}")
    limits = {"max_model_len": 128, "max_num_batched_tokens": 32, "kv_cache_bytes": (8 + 2) * PAGE_BYTES}
    with Engine(folder, chat_template=template, **limits) as engine:
        yield engine.ready()


def test_requests_that_overflow_the_cache_all_get_their_own_answers(cramped, folder):
    prompts = random_prompts(8, 4, 88)
    prompts += [prompts[0], prompts[1][:40] + prompts[2][:9]]  # these share pages with others
    reply = cramped.complete(prompts, max_tokens=40)
    expected = greedy_texts(folder, prompts, 40)
    assert [choice.text for choice in reply.choices] == [text.rstrip("\ufffd") for text in expected]


def test_a_seed_survives_being_put_out_of_the_cache(cramped):
    sampled = {"temperature": 1, "seed": 3, "max_tokens": 60, "presence_penalty": 1, "extra_body": {"top_k": 50}}
    prompts = random_prompts(5, 10, 20)
    together = [choice.text for choice in cramped.complete(prompts, **sampled).choices]
    assert together == [cramped.complete(prompt, **sampled).choices[0].text for prompt in prompts]


def test_a_request_may_fill_the_context_exactly(cramped):
    assert cramped.complete(random_prompts(1, 120, 120), max_tokens=8).usage.total_tokens == 128


def test_clients_that_leave_a_full_cache_do_not_block_it(cramped):
    def read_some_and_leave(prompt):
        with cramped.complete(prompt, max_tokens=100, stream=True, timeout=20) as stream:
            return len(list(zip(range(40), stream, strict=False)))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(read_some_and_leave, random_prompts(16, 5, 28))) == {40}
    wait_for(lambda: cramped.metric("num_requests_running") == 0)
    assert cramped.complete("Hello", timeout=20).usage.completion_tokens == 16


def test_the_models_generation_config_gives_the_defaults(cramped):
    def answer(**fields):
        return cramped.chat("Hello", max_tokens=None, **fields)

    assert answer().usage.completion_tokens == 5
    assert answer(temperature=None).choices == answer(temperature=0).choices
    assert answer(temperature=2, seed=0, extra_body={"top_k": -1}).choices != answer(temperature=0).choices


def test_a_chat_template_from_a_file_replaces_the_models(cramped):
    chat = cramped.chat("Hello", extra_body={"chat_template_kwargs": {"ending": " there"}})
    assert chat.choices[0].message.content == cramped.complete("Hello there", max_tokens=12).choices[0].text


def test_sliding_windows_and_soft_caps_match_generate(tmp_path):
    folder = save_tiny_model(tmp_path, "gemma2", sliding_window=24, attn_logit_softcapping=1.0, query_pre_attn_scalar=4)
    prompts = random_prompts(4, 5, 150)
    with Engine(folder, max_num_batched_tokens=80) as engine:
        expected = [text.rstrip("\ufffd") for text in greedy_texts(folder, prompts, 30)]
        assert [choice.text for choice in engine.ready().complete(prompts, max_tokens=30).choices] == expected
