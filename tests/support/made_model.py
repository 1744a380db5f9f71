"""A Llama with random weights and a tokenizer of its own, made with no network."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

LONGEST = 2048
HEAD_SIZE = 64


def make_model(folder, *, layers, width, words):
    vocabulary = {word: number for number, word in enumerate(["<unk>", "</s>", *text_of(words - 2).split()])}
    by_word = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    by_word.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=by_word, unk_token="<unk>", eos_token="</s>").save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // HEAD_SIZE,
        num_key_value_heads=width // HEAD_SIZE // 2,
        max_position_embeddings=LONGEST,
        bos_token_id=None,
        eos_token_id=1,
    )
    model = AutoModelForCausalLM.from_config(config, dtype="float16", attn_implementation="sdpa")
    model.save_pretrained(folder)


def text_of(tokens, first=0):
    return " ".join(f"w{number}" for number in range(first, first + tokens))
