"""What is read from a chat template, wherever the model keeps it."""

import json

import pytest
from sizing.builders import LLAMA_8B

from moorage.app.planning import read_shapes
from moorage.sizing.chat_format import ChatFormat, Mark, chat_format_from
from moorage.sizing.hub import read_model
from moorage.spec.config import ModelConfig
from moorage.spec.config_file import load_config

WANTED, OTHER = "{% if tools %}<tool_call>{% endif %}", "[TOOL_CALLS]"


def saved(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in {"config.json": LLAMA_8B, **files}.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(folder)


def named(**templates):
    return [{"name": name, "template": template} for name, template in templates.items()]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": WANTED}},
        {"tokenizer_config.json": json.dumps({"chat_template": WANTED}).encode("utf-8-sig")},
        {"tokenizer_config.json": {"chat_template": named(default=OTHER, tool_use=WANTED)}},
        {"tokenizer_config.json": {"chat_template": named(rag=OTHER, default=WANTED)}},
        {"tokenizer_config.json": {"chat_template": OTHER}, "chat_template.json": {"chat_template": WANTED}},
        {"chat_template.json": {"chat_template": OTHER}, "chat_template.jinja": WANTED.encode()},
        {"tokenizer_config.json": b"{cut", "chat_template.jinja": b"\xff" + WANTED.encode()},
    ],
)
def test_the_template_is_found_in_each_of_its_places(tmp_path, files):
    chat = read_model(ModelConfig(model=saved(tmp_path, files))).chat
    assert (chat.has_template, chat.takes_tools, chat.marks) == (True, True, {Mark.TOOL_CALL})


def test_the_users_template_beats_the_tokenizers_which_beats_the_models(tmp_path):
    own = {"model": saved(tmp_path / "model", {"chat_template.jinja": b"<think>"})}
    tokenizer = {"tokenizer": saved(tmp_path / "tokenizer", {"tokenizer_config.json": {"chat_template": OTHER}})}
    models = {"a": own, "b": own | tokenizer, "c": own | tokenizer | {"chat_template": WANTED}}
    marks = [shape.chat.marks for shape in read_shapes(load_config({"models": models})).values()]
    assert marks == [{Mark.THINK}, {Mark.MISTRAL_CALLS}, {Mark.TOOL_CALL}]


@pytest.mark.parametrize("content", [b"", b"[1]", b"\xff\xfe\x00", b"[" * 100_000], ids=range(4))
def test_a_file_that_cannot_be_read_tells_nothing(tmp_path, content):
    assert read_model(ModelConfig(model=saved(tmp_path, {"tokenizer_config.json": content}))).chat == ChatFormat()


@pytest.mark.parametrize("odd", [None, 7, [7, {"name": []}], {"default": 7, "fields": 7}])
def test_values_of_the_wrong_kind_are_no_template(tmp_path, odd):
    config = dict.fromkeys(("chat_template", "added_tokens_decoder", "response_template"), odd)
    chat = read_model(ModelConfig(model=saved(tmp_path, {"tokenizer_config.json": config}))).chat
    assert chat == ChatFormat(has_template=False)


@pytest.mark.parametrize(
    ("prompt", "opens", "switch"),
    [
        ("{{ 'bot:' }}", False, None),
        ("{{ 'bot:<think>\\n' }}", True, None),
        ("bot:<seed:think>", True, None),
        ("{% if enable_thinking is false %}{{ '<think>\\n\\n</think>' }}{% endif %}", False, "enable_thinking"),
        ("{{ '<think>' ~ '\\n' ~ '</think>' }}", False, None),
        ("{{ '<think>' if thinking else '<think></think>' }}", True, "thinking"),
    ],
)
def test_only_the_generation_prompt_can_open_a_thought(prompt, opens, switch):
    history = "{% for each in messages %}<think>{{ each.thinking }}</think>{{ each.content }}{% endfor %}"
    chat = chat_format_from({}, history + "{% if add_generation_prompt %}" + prompt + "{% endif %}", "llama")
    assert (chat.opens_thought, chat.thinking_switch) == (opens, switch)


def test_a_family_whose_prompts_are_written_by_code_may_open_a_thought():
    assert chat_format_from({}, None, "deepseek_v4").opens_thought
