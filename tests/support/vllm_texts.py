"""Lines of vLLM's log, with the figures that a test gives them."""


def info(text, process="EngineCore"):
    return f"({process} pid=81) INFO 03-02 10:11:12 [gpu_worker.py:905] {text}"


def error(text):
    return f"(EngineCore pid=81) ERROR 03-02 10:11:12 [core.py:708] ValueError: {text}"


def cache(gib, tokens, length):
    held = f"GPU KV cache size: {tokens:,} tokens, Maximum concurrency for {length:,} tokens per request"
    return "\n".join(map(info, (f"Available KV cache memory: {gib:.2f} GiB", f"{held}: {tokens / length:.2f}x")))


def too_long(length, needed, available, fits):
    return error(
        f"To serve at least one request with the model's max seq len ({length}), ({needed} GiB KV cache is needed, "
        f"which is larger than the available KV cache memory ({available} GiB). Based on the available memory, "
        f"the estimated maximum model length is {fits}. Try increasing `gpu_memory_utilization`"
    )


def no_room(available):
    return info(f"Available KV cache memory: {available} GiB\n") + error("No available memory for the cache blocks.")


def too_many_states(sequences, blocks):
    return error(f"max_num_seqs ({sequences}) exceeds available Mamba cache blocks ({blocks}). Each decode sequence")


def share_not_free(free, total):
    return error(f"Free memory on device cuda:0 ({free}/{total} GiB) on startup is less than desired GPU memory")


def item_too_large(item, step):
    return error(
        f"Chunked MM input disabled but max_tokens_per_mm_item ({item}) is larger than max_num_batched_tokens ({step})."
    )


def prompt_too_large(length, step):
    return error(f"max_num_batched_tokens ({step}) is smaller than max_model_len ({length}). This effectively limits")
