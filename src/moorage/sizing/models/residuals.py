"""What some families add to the path between layers: several streams, and embeddings that enter at a layer."""

from moorage.sizing.models.fields import Fields
from moorage.sizing.models.mixers import linear
from moorage.sizing.shape import Split, Tensor


def streams(config: Fields) -> int:
    return config.count("hc_mult", "hc_count", default=1, most=64)


def stream_mixers(config: Fields, hidden: int, count: int) -> list[Tensor]:
    """Hyper-connections, which mix the streams before each part of a layer and after the last layer."""
    many = streams(config)
    if many == 1:
        return []
    rank = config.optional_count("hc_lowrank")
    return [Tensor("hyper_connections", count * (2 * rank + many + 1 if rank else (2 + many) * many), many * hidden)]


def layer_embeddings(config: Fields, hidden: int, layers: int) -> list[Tensor]:
    """Gemma's small embedding of a token for each layer. All are looked up at once, before the first layer."""
    width = layers * config.optional_count("hidden_size_per_layer_input")
    if not width:
        return []
    vocabulary = config.count("vocab_size_per_layer_input", "vocab_size")
    return [
        Tensor("embed_tokens_per_layer", vocabulary, width, Split.VOCABULARY),
        Tensor("per_layer_model_projection", width, hidden, Split.ROWS),
    ]


def layer_embedding_gate(config: Fields, hidden: int) -> list[Tensor]:
    if not (width := config.optional_count("hidden_size_per_layer_input")):
        return []
    return [
        *linear("per_layer_input_gate", width, hidden, Split.WHOLE),
        *linear("per_layer_projection", hidden, width, Split.WHOLE),
    ]


def ngram_embedding(config: Fields, hidden: int) -> list[Tensor]:
    """Qwen 4's table of hashed n-grams. Its heads divide the width among them."""
    width, rows = config.count("ple_embed_dim", default=hidden), config.count("ngram_vocab_size_base", most=2**32)
    return [
        Tensor("ple.ngram_embedding", rows, width, Split.ROWS, offloaded=True),
        *linear("ple.key_proj", streams(config) * hidden, width, Split.WHOLE),
        *linear("ple.value_proj", hidden, width, Split.WHOLE),
    ]
