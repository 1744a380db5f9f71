"""How a family that we do not know is read: as a Llama, but for what its config gives away."""

from dataclasses import replace

from moorage.sizing.models.families import LLAMA, SHARED_EXPERTS, Family
from moorage.sizing.models.fields import Fields
from moorage.sizing.models.mixers import read_sizes

_UNGATED = ("relu", "relu2", "xielu")
"""Activations that published models use between two matrices. GELU goes both ways, and three is the larger count."""


def guess_family(config: Fields) -> tuple[Fields, Family]:
    config = replace(config, by_layer=True)
    # An MLP of the usual width, where its own goes by a name that we do not know.
    config = replace(config, defaults={"intermediate_size": 4 * read_sizes(config).hidden})
    activation = config.data.get("mlp_hidden_act") or config.data.get("hidden_act")
    gated = activation not in _UNGATED and not config.flag("is_encoder_decoder")
    return config, replace(LLAMA, gated=gated, names=SHARED_EXPERTS)
