"""Attention by sequence against the textbook's arithmetic."""

import pytest
import torch

from moorage.builtin.attention import attend_by_sequence


def textbook(query, key, value, sliding_window=None, softcap=None, s_aux=None):
    key, value = key.repeat_interleave(2, dim=1), value.repeat_interleave(2, dim=1)
    scores = query @ key.mT / 8**0.5
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    distance = torch.arange(key.shape[2])[-query.shape[2] :, None] - torch.arange(key.shape[2])
    scores = scores.masked_fill((distance < 0) | (distance >= (sliding_window or 10**6)), -torch.inf).exp()
    sink = 0 if s_aux is None else s_aux.exp().view(1, -1, 1, 1)
    return (scores / (scores.sum(dim=-1, keepdim=True) + sink) @ value).transpose(1, 2)


@pytest.mark.parametrize(
    "kind", [{}, {"sliding_window": 9}, {"softcap": 1.5, "sliding_window": 9}, {"s_aux": torch.arange(4.0)}], ids=str
)
def test_each_sequence_attends_only_to_its_own_past(kind):
    torch.manual_seed(0)
    lengths = [(1, 9), (70, 70), (5, 13)]  # a decoding step, a whole prompt, and the rest of one
    sequences = [(torch.randn(1, 4, q, 8), torch.randn(1, 2, k, 8), torch.randn(1, 2, k, 8)) for q, k in lengths]
    packed = [torch.cat(parts, dim=2) for parts in zip(*sequences, strict=True)]
    query_edges, key_edges = torch.tensor([(0, 0), *lengths]).cumsum(dim=0).T
    output, _ = attend_by_sequence(None, *packed, None, cu_seq_lens_q=query_edges, cu_seq_lens_k=key_edges, **kind)
    torch.testing.assert_close(output, torch.cat([textbook(*sequence, **kind) for sequence in sequences], dim=1))
