"""What a request asks of generation, once the model's defaults and the context's limit are applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moorage.builtin.bodies import CompletionBody, GenerationBody
from moorage.builtin.errors import RequestError

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions; a chat may fill the context


@dataclass(frozen=True)
class GenerationDefaults:
    """From the model's generation_config.json."""

    eos_ids: frozenset[int]
    sampling: Mapping[str, Any]
    max_tokens: int | None


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    include_stop_str_in_output: bool = False


_TAKEN_AS_SENT = {
    "min_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "include_stop_str_in_output",
}


def resolve_sampling(
    body: GenerationBody, defaults: GenerationDefaults, prompt_tokens: int, max_model_len: int, vocabulary: int
) -> Sampling:
    logit_bias = {int(token): bias for token, bias in body.logit_bias.items()}
    check_token_ids(list(logit_bias), vocabulary, "logit_bias")
    check_token_ids(body.stop_token_ids, vocabulary, "stop_token_ids")
    eos_ids = frozenset() if body.ignore_eos else frozenset(eos for eos in defaults.eos_ids if 0 <= eos < vocabulary)
    return Sampling(
        max_tokens=_max_tokens(body, defaults, prompt_tokens, max_model_len),
        logit_bias=logit_bias,
        stop=tuple(stop for stop in body.stop if stop),
        stop_token_ids=eos_ids.union(body.stop_token_ids),
        **{**defaults.sampling, **body.model_dump(include=_TAKEN_AS_SENT, exclude_unset=True)},
    )


def check_token_ids(tokens: list[int], vocabulary: int, param: str) -> None:
    if tokens and not (min(tokens) >= 0 and max(tokens) < vocabulary):
        raise RequestError(f"Token ids in {param} must be from 0 to {vocabulary - 1}.", param=param)


def past_the_context(max_model_len: int, detail: str, param: str) -> RequestError:
    # Clients recognise this error by OpenAI's wording as well as by its code.
    message = f"This model's maximum context length is {max_model_len} tokens. However, {detail}."
    return RequestError(message, param=param, code="context_length_exceeded")


def _max_tokens(body: GenerationBody, defaults: GenerationDefaults, prompt_tokens: int, max_model_len: int) -> int:
    is_completion = isinstance(body, CompletionBody)
    asked = body.max_completion_tokens or body.max_tokens
    room = max_model_len - prompt_tokens
    if (asked or 1) > room:
        detail = f"the prompt has {prompt_tokens} tokens and the answer needs room for {asked or 1}"
        raise past_the_context(max_model_len, detail, "prompt" if is_completion else "messages")
    max_tokens = asked or min(room, COMPLETION_TOKENS if is_completion else defaults.max_tokens or room)
    if body.min_tokens > max_tokens:
        raise RequestError(f"min_tokens must be at most max_tokens, which is {max_tokens}.", param="min_tokens")
    return max_tokens
