"""What transformers itself answers, and tiny models with random weights for what the real ones cannot show."""

import torch
from builtin.launching import SMOL, folder_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def greedy_texts(folder, prompts, max_tokens, **options):
    """A prompt is a text, a list of token ids or a list of messages."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    texts = []
    for prompt in prompts:
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt)
        elif isinstance(prompt[0], dict):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([prompt])
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens, **options
        )
        texts.append(tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))
    return texts


def save_tiny_model(folder, model_type="llama", generation=None, **config):
    tokenizer = AutoTokenizer.from_pretrained(folder_of(SMOL))
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.3,  # large enough that attention decides the next token
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | config))
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
