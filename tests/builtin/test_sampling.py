"""The sampler, on small vocabularies whose right answers can be worked out by hand."""

from collections import Counter

import pytest
import torch

from moorage.builtin.requests import Sampling
from moorage.builtin.sampling import Sampler

CHANCES = [0.5, 0.3, 0.15, 0.05]


def draw(count, logits=None, prompt=(3,), seed=0, **sampling):
    logits = torch.tensor(CHANCES).log() if logits is None else torch.tensor(logits)
    sampler = Sampler(Sampling(max_tokens=count, **sampling), prompt, seed, torch.device("cpu"))
    return [sampler.choose(logits.clone()) for _ in range(count)]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, [chance**2 for chance in CHANCES]),
        ({"temperature": 1e-30}, [1]),
        ({"top_k": 2}, CHANCES[:2]),
        ({"top_k": 10**18}, CHANCES),
        ({"top_p": 0.9}, CHANCES[:3]),
        ({"top_p": 0.0}, [1]),
        ({"top_k": 2, "top_p": 0.6}, [1]),
        ({"min_p": 0.5}, CHANCES[:2]),
    ],
    ids=str,
)
def test_tokens_are_drawn_in_proportion(sampling, weights):
    counts = Counter(draw(1500, **sampling))
    expected = {token: weight / sum(weights) for token, weight in enumerate(weights)}
    assert {token: count / 1500 for token, count in counts.items()} == pytest.approx(expected, abs=0.04)


def test_a_wide_nucleus_is_kept_whole():
    drawn = draw(300, logits=torch.linspace(0, -0.01, 2000).tolist(), top_p=0.5)
    assert 900 < max(drawn) < 1000


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.8}, [0, 0, 1, 0]),
        ({"repetition_penalty": 4, "prompt": [1]}, [0, 2, 0, 0]),
        ({"logit_bias": {2: 100}}, [2, 2, 2, 2]),
        ({"min_tokens": 2, "stop_token_ids": frozenset({0})}, [1, 1, 0, 0]),
        ({"min_tokens": 2}, [0, 0, 0, 0]),
    ],
    ids=str,
)
def test_penalties_and_biases_move_the_greedy_choice(sampling, expected):
    assert draw(4, logits=[3.0, 2.0, 1.0], temperature=0, **sampling) == expected


def test_any_integer_is_a_seed():
    assert draw(30, seed=-5) == draw(30, seed=-5) != draw(30, seed=2**64 + 1)
