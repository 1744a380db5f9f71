"""Attention over a packed batch, one sequence at a time.

Without a flash kernel, transformers attends from every token of a batch to every key of the batch, through a mask as
wide as the whole cache. Taking each sequence alone bounds work and memory by the length of a request instead.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

BY_SEQUENCE = "by_sequence"

# Queries scored at once where no fused kernel applies, since those scores are held in memory.
_SCORED_QUERIES = 64


def attend_by_sequence(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size] with the sequences end to end, and gives [1, tokens, heads, size]."""
    if attention_mask is not None or other.get("position_bias") is not None:
        raise NotImplementedError("its attention needs a mask or a bias of its own")
    query_edges = [0, query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
    key_edges = [0, key.shape[2]] if cu_seq_lens_k is None else cu_seq_lens_k.tolist()
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    outputs = []
    for (q_start, q_end), (k_start, k_end) in zip(pairwise(query_edges), pairwise(key_edges), strict=True):
        q, k, v = query[:, :, q_start:q_end], key[:, :, k_start:k_end], value[:, :, k_start:k_end]
        if softcap is None and s_aux is None:
            outputs.append(_fused(q, k, v, scale, sliding_window))
        else:
            outputs.append(_scored(q, k, v, scale, sliding_window, softcap, s_aux))
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


def _fused(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    _, heads, length, size = query.shape
    kv_heads = key.shape[1]
    if length == 1:
        # The cache gives one token exactly the keys it may see, so heads that share keys can pose as a run of queries.
        output = scaled_dot_product_attention(query.reshape(1, kv_heads, -1, size), key, value, scale=scale)
        return output.reshape(1, heads, 1, -1)
    key, value = _for_every_head(key, heads), _for_every_head(value, heads)
    return scaled_dot_product_attention(query, key, value, attn_mask=_visible(query, key, window), scale=scale)


def _scored(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    heads = query.shape[1]
    key, value = _for_every_head(key, heads), _for_every_head(value, heads)
    masks = _visible(query, key, window).split(_SCORED_QUERIES)
    outputs = []
    for queries, visible in zip(query.split(_SCORED_QUERIES, dim=2), masks, strict=True):
        scores = (queries @ key.transpose(2, 3)).float().mul_(scale)
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        total = scores.masked_fill_(~visible, -torch.inf).logsumexp(dim=-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.view(1, heads, 1, 1).float())
        outputs.append(scores.sub_(total).exp_().to(value.dtype) @ value)
    return torch.cat(outputs, dim=2)


def _for_every_head(states: Tensor, heads: int) -> Tensor:
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], dim=1)


def _visible(query: Tensor, key: Tensor, window: int | None) -> Tensor:
    """Which keys each query may see. The queries are the sequence's last tokens."""
    past = key.shape[2] - query.shape[2]
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril_(past)
    return visible if window is None else visible.triu_(past - window + 1)


AttentionInterface.register(BY_SEQUENCE, attend_by_sequence)
