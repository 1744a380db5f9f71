"""Reading a request's body, and applying the model's defaults to it."""

import orjson
import pytest

from moorage.builtin.bodies import ChatBody, CompletionBody
from moorage.builtin.errors import RequestError
from moorage.builtin.requests import GenerationDefaults, resolve_sampling

DEFAULTS = GenerationDefaults(frozenset({2}), {"temperature": 0.6, "top_k": 20}, max_tokens=None)


def chat(**fields):
    return ChatBody.parse(orjson.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields), "model")


def completion(**fields):
    return CompletionBody.parse(orjson.dumps({"prompt": "Hi"} | fields), "model")


def sampling(body, prompt_tokens=10):
    return resolve_sampling(body, DEFAULTS, prompt_tokens, max_model_len=100, vocabulary=50)


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True},
        {"top_logprobs": 2},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
        {"temprature": 0},
        {"temperature": "0"},
        {"temperature": -1},
        {"top_p": 1.5},
        {"n": 0},
        {"n": True},
        {"n": 10**9},
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"repetition_penalty": 0},
        {"stop": [1]},
        {"stop": "x" * 2000},
        {"logit_bias": {"the": 1}},
        {"stream": "yes"},
        {"messages": []},
        {"messages": "Hi"},
        {"messages": [{"role": "tool", "content": "4"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
    ],
    ids=lambda fields: str(fields)[:50],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields):
    with pytest.raises(RequestError) as refusal:
        chat(**fields)
    assert refusal.value.status == 400
    assert refusal.value.param.split(".")[0] in fields


@pytest.mark.parametrize("fields", [{"logprobs": 0}, {"echo": True}, {"prompt": []}, {"prompt": [1, "a"]}], ids=str)
def test_completions_refuse_what_they_cannot_honour(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        completion(**fields)


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 10**5, b'{"n": NaN}'], ids=len)
def test_a_body_that_is_no_json_object_is_refused(body):
    with pytest.raises(RequestError, match="JSON"):
        CompletionBody.parse(body, "model")


def test_fields_that_ask_for_nothing_are_accepted():
    echoed = {"role": "user", "content": "Hi", "refusal": None, "tool_calls": [], "annotations": []}
    assert chat(messages=[echoed], logprobs=False, tools=[], tool_choice="auto", user="u", audio=None, n=None) == chat()


@pytest.mark.parametrize(
    ("prompt", "prompts"), [("a", ["a"]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1], [2]], [[1], [2]])]
)
def test_every_form_of_prompt_becomes_a_list(prompt, prompts):
    assert completion(prompt=prompt).prompt == prompts


def test_the_models_defaults_yield_to_the_request():
    resolved = sampling(chat(temperature=1, top_k=None, stop_token_ids=[7], stop=""))
    assert (resolved.temperature, resolved.top_k, resolved.stop_token_ids, resolved.stop) == (1, 20, {2, 7}, ())


def test_a_chat_may_fill_the_context_and_a_completion_gets_sixteen_tokens():
    assert sampling(chat()).max_tokens == 90
    assert sampling(completion()).max_tokens == 16
    assert sampling(completion(), prompt_tokens=95).max_tokens == 5
    assert sampling(chat(max_tokens=5, max_completion_tokens=7)).max_tokens == 7


@pytest.mark.parametrize(("fields", "prompt_tokens"), [({"max_tokens": 91}, 10), ({}, 100)])
def test_an_answer_with_no_room_is_refused(fields, prompt_tokens):
    with pytest.raises(RequestError) as refusal:
        sampling(chat(**fields), prompt_tokens)
    assert refusal.value.code == "context_length_exceeded"
