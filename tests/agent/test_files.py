from moorage.agent.files import files_needed, has_all_weights
from moorage.spec.sources import Need, Source

CLUTTER = [
    "README.md",
    "onnx/model.onnx",
    "onnx/config.json",
    "original/consolidated.00.pth",
    "4bit/model.safetensors",
    "m.gguf",
]
SMALL = ["1_Pooling/config.json", "chat_template.jinja", "config.json", "merges.txt", "tokenizer.model.v3"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
PICKLES = ["pytorch_model.bin", "pytorch_model.bin.index.json"]


def test_one_copy_of_the_weights_is_fetched():
    listing = [*CLUTTER, *SMALL, *SHARDS, *PICKLES, "consolidated.safetensors", "modeling.py"]
    assert files_needed(listing, Source("org/name")) == sorted([*SMALL, *SHARDS])


def test_pickles_do_when_there_is_nothing_else():
    assert files_needed([*PICKLES, "training_args.bin"], Source("org/name")) == PICKLES


def test_a_tokenizer_comes_without_weights_and_code_only_when_trusted():
    source = Source("org/name", need=Need.TOKENIZER, with_code=True)
    assert files_needed([*SMALL, *SHARDS, "tokenization.py"], source) == sorted([*SMALL, "tokenization.py"])


def test_a_missing_shard_is_noticed(tmp_path):
    found = [has_all_weights(tmp_path)]
    for shard in SHARDS[:2]:
        (tmp_path / shard).touch()
        found.append(has_all_weights(tmp_path))
    assert found == [False, False, True]
