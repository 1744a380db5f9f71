"""Choosing the next token of one sequence, with settings and randomness that are its own."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from moorage.builtin.requests import Sampling

# Below this a temperature means greedy, as in vLLM; dividing by it would overflow.
_GREEDY_BELOW = 1e-5

# A nucleus is nearly always among this many tokens, and sorting the whole vocabulary takes milliseconds.
_LIKELY_NUCLEUS = 512


class Sampler:
    def __init__(self, sampling: Sampling, prompt: Sequence[int], seed: int, device: torch.device) -> None:
        self._sampling = sampling
        self._prompt = prompt
        self._generated: Counter[int] = Counter()
        self._random = torch.Generator(device).manual_seed(seed % 2**64)

    def choose(self, logits: Tensor) -> int:
        """The next token, given float32 logits over the vocabulary, which are changed in place."""
        self._adjust(logits)
        token = int(logits.argmax() if self._sampling.temperature < _GREEDY_BELOW else self._draw(logits))
        self._generated[token] += 1
        return token

    def _adjust(self, logits: Tensor) -> None:
        sampling = self._sampling
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.tensor(list({*self._prompt, *self._generated}), device=logits.device)
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._generated and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = logits.new_tensor(list(self._generated.values()))
            logits[list(self._generated)] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        if sampling.min_tokens and self._generated.total() < sampling.min_tokens:
            logits[list(sampling.stop_token_ids)] = -torch.inf

    def _draw(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        weights = (logits / sampling.temperature).softmax(dim=0)
        if sampling.min_p:
            weights.masked_fill_(weights < sampling.min_p * weights.max(), 0)
        if 0 < sampling.top_k < len(weights):
            weights.masked_fill_(weights < weights.topk(sampling.top_k).values[-1], 0)
        if sampling.top_p < 1:
            weights.masked_fill_(weights < _least_in_nucleus(weights, sampling.top_p), 0)
        # Each token runs an exponential race. Unlike a draw from the running total, its winner all but never
        # changes with the rounding that other sequences in the batch bring, so a seed gives the same text.
        uniform = torch.rand(len(weights), generator=self._random, device=weights.device)
        return (weights / -uniform.clamp_(min=1e-30).log_()).argmax()


def _least_in_nucleus(weights: Tensor, top_p: float) -> Tensor:
    wanted = top_p * weights.sum()
    ranked = weights.topk(min(_LIKELY_NUCLEUS, len(weights))).values
    if ranked.sum() < wanted:
        ranked = weights.sort(descending=True).values
    return ranked[min(int((ranked.cumsum(dim=0) < wanted).sum()), len(ranked) - 1)]
