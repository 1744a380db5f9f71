"""Which parsers a model gets, and how they reach vLLM."""

import json
import re
from dataclasses import replace

import pytest
from sizing.builders import llama
from support.planning import MODELS, SMALL, cluster, config, model

import moorage
from moorage.app.importing import import_deployment
from moorage.engines.protocol import Site
from moorage.engines.registry import engine_at, engine_of
from moorage.engines.vllm.names import names_of
from moorage.engines.vllm.parser_rules import REASONING_RULES, TOOL_CALL_RULES
from moorage.engines.vllm.releases import NEWEST
from moorage.sizing.chat_format import Mark, chat_format_from
from moorage.spec.config import ModelConfig
from moorage.spec.installation import Installation


def template(call, prompt=""):
    return "{% if tools %}" + call + "{% endif %}{% if add_generation_prompt %}bot:" + prompt + "{% endif %}"


HERMES = template('<tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>')
THINKS = template("<tool_call>", "{% if not enable_thinking %}<think></think>{% endif %}")
XML = template("<tool_call><function=NAME>", "<think>")
LLAMA = template("<|start_header_id|>ipython")
R1 = template(Mark.DEEPSEEK_CALLS, "<think>")
MAGISTRAL = template("[TOOL_CALLS][THINK]")


def shape(model_type="llama", text=None, tokens=(), vocab_size=131_072, **tokenizer):
    """With no text and no tokens, the tokenizer's files were not to be had."""
    if tokens:
        tokenizer["added_tokens_decoder"] = {number: {"content": token} for number, token in enumerate(tokens)}
    files = {"tokenizer_config.json": json.dumps(tokenizer).encode(), "chat_template.jinja": (text or "").encode()}
    chat = chat_format_from(files, None, model_type)
    return replace(llama(), model_type=model_type, vocab_size=vocab_size, chat=chat)


def chosen(shape, version=NEWEST, **keys):
    """The two parsers, and the findings about them."""
    engine, entry = engine_at("vllm", Installation(version)), ModelConfig(model="model", **keys)
    parsers = engine.parsers(entry, shape)
    findings = [each for each in engine.check_model("m", entry, shape) if each.code != "model-unsupported"]
    return parsers.tool_call, parsers.reasoning, findings


@pytest.mark.parametrize(
    ("model_type", "text", "tools", "reasoning"),
    [
        ("qwen2", HERMES, "hermes", None),
        ("qwen3_moe", THINKS, "hermes", "qwen3"),
        ("qwen3_moe", template("<tool_call><function=NAME>"), "qwen3_coder", None),
        ("qwen3_5", XML, "qwen3_coder", "qwen3"),
        ("nemotron_h", XML, "qwen3_coder", "nemotron_v3"),
        ("llama", LLAMA, "llama3_json", None),
        ("llama", template("<|start_header_id|>ipython [func_name1(x=1)]"), "pythonic", None),
        ("llama", HERMES + LLAMA, "hermes", None),
        ("mistral3", MAGISTRAL, "mistral", "mistral"),
        ("deepseek_v3", R1, "deepseek_v3", "deepseek_r1"),
        ("deepseek_v3", template(Mark.DEEPSEEK_CALLS, "{{ '<think>' if thinking }}"), "deepseek_v31", "deepseek_v3"),
        ("deepseek_v32", R1, "deepseek_v32", "deepseek_v3"),
        ("glm4_moe", template("<tool_call>{function-name}\n<arg_key>"), "glm45", "glm45"),
        ("glm4_moe", template("<tool_call>{function-name}<arg_key>"), "glm47", "glm45"),
        ("kimi_k2", template("<|tool_calls_section_begin|>"), "kimi_k2", None),
        ("gemma4", template("<|tool_call>"), "gemma4", "gemma4"),
        ("granitemoehybrid", HERMES, "granite4", None),
        # With no template to be had, only a family that has one format tells.
        ("gpt_oss", None, "openai", "openai_gptoss"),
        ("gemma4", None, "gemma4", "gemma4"),
        ("llama4", None, "llama4_pythonic", None),
        ("minimax_m2", None, "minimax_m2", "minimax_m2"),
        ("llama", None, None, None),
        ("qwen3_moe", None, None, None),
        ("nemotron_h", None, None, None),
        # A template in another format outweighs the family.
        ("gemma4", "{{ messages }}", None, None),
    ],
)
def test_auto_goes_by_template_and_family(model_type, text, tools, reasoning):
    assert chosen(shape(model_type, text), reasoning_parser="auto")[:2] == (tools, reasoning)


def test_every_rule_names_parsers_that_the_newest_release_has():
    names = names_of(Installation(NEWEST))
    for rules, known in ((TOOL_CALL_RULES, names.tool_parsers), (REASONING_RULES, names.reasoning_parsers)):
        assert {name for rule in rules for name in rule.parsers.split()} <= known


@pytest.mark.parametrize(
    ("unfit", "version", "says"),
    [
        (shape("qwen2", R1), NEWEST, "its tokenizer may lack"),
        (shape("llama", LLAMA, tokens=["<|eot_id|>"]), NEWEST, "<|python_tag|>"),
        (shape("mistral", MAGISTRAL, vocab_size=32_000), NEWEST, "[TOOL_CALLS]"),
        (shape("gemma4", template("<|tool_call>")), "0.17.0", "gemma4"),
        (shape("llama", template("<novel>")), NEWEST, "no sign of them"),
    ],
)
def test_a_parser_that_could_stop_the_engine_is_left_out_with_a_note(unfit, version, says):
    tools, _, findings = chosen(unfit, version, reasoning_parser="none")
    assert (tools, [(each.code, each.severity) for each in findings]) == (None, [("parser-missing", "note")])
    assert says in findings[0].message
    assert chosen(unfit, version, tool_call_parser="off", reasoning_parser="none") == (None, None, [])


def test_a_tokenizer_that_lists_the_token_suits_in_any_family():
    assert chosen(shape("qwen2", R1, tokens=[Mark.DEEPSEEK_CALLS]))[0] == "deepseek_v3"


def test_an_older_release_gets_what_it_has():
    assert chosen(shape("granitemoehybrid", HERMES), "0.13.0")[0] == "hermes"
    assert chosen(shape("mistral3", MAGISTRAL), "0.25.1", reasoning_parser="auto")[:2] == ("mistral", None)


@pytest.mark.parametrize("quiet", [shape("gemma4", tokens=["<|tool_call>"]), replace(shape("gemma4"), task="embed")])
def test_a_model_that_does_not_chat_gets_none_and_a_note_only_if_one_was_asked_for(quiet):
    assert chosen(quiet) == (None, None, [])
    *parsers, findings = chosen(quiet, tool_call_parser="auto", reasoning_parser="auto")
    assert (parsers, [each.code for each in findings]) == ([None, None], ["parser-missing"] * 2)


def test_a_response_template_is_used_only_where_vllm_can_serve_it():
    def described(*fields):
        return shape(text=template("<novel>"), response_template={"fields": {key: {"open": "<"} for key in fields}})

    assert chosen(described("thinking", "tool_calls"), reasoning_parser="auto")[:2] == ("hf", "hf")
    assert chosen(described("tool_calls", "citations"))[0] is None
    assert chosen(described("tool_calls"), reasoning_parser="qwen3")[:2] == (None, "qwen3")
    assert chosen(shape(text=HERMES), engine_args={"reasoning_parser": "hf"})[:2] == (None, "hf")


@pytest.mark.parametrize(
    "keys",
    [
        {"tool_call_parser": "hermes", "engine_args": {"tool-call-parser": "mistral"}},
        {"tool_call_parser": "none", "engine_args": {"tool_call_parser": "mistral"}},
        {"tool_call_parser": "none", "engine_args": {"enable_auto_tool_choice": True}},
        {"tool_call_parser": "hermes", "engine_args": {"enable_auto_tool_choice": False}},
        {"reasoning_parser": "none", "engine_args": {"structured_outputs_config.reasoning_parser": "qwen3"}},
    ],
)
def test_engine_args_that_contradict_a_key_are_refused(keys):
    assert [(each.code, each.severity) for each in chosen(shape(text=HERMES), **keys)[2]] == [
        ("invalid-input", "error")
    ]


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.setenv("MOORAGE_MODEL_PATH", str(MODELS))
    return lambda **keys: config({"chat": model(SMALL, **{"chat_template": THINKS} | keys)})


def test_reasoning_is_offered_with_a_patch_and_never_assumed(chat):
    result = moorage.plan(chat(), cluster("H100"))
    [note] = [each for each in result.findings if each.code == "reasoning-not-parsed"]
    assert (result.verdict, result.replicas[0].reasoning_parser) == ("runs", None)
    patched = moorage.plan(chat().patched(note.fixes[0].patch), cluster("H100"))
    assert patched.replicas[0].reasoning_parser == "qwen3"
    assert note.code not in [each.code for each in patched.findings]


@pytest.mark.parametrize("quiet", [shape("gpt_oss"), shape("qwen3", "<think>{{ earlier }}</think>" + HERMES)])
def test_reasoning_is_not_offered_where_vllm_parses_it_anyway_or_only_history_has_thoughts(quiet):
    assert chosen(quiet)[2] == []


@pytest.mark.parametrize(
    ("engine_args", "parser"),
    [
        ({}, "hermes"),
        ({"enable-auto-tool-choice": True}, "hermes"),
        ({"tool_call_parser": "xlam"}, "xlam"),
        ({"--tool-call-pars": "xlam", "enable_auto_tool": True, "reasoning-parser": "qwen3"}, "xlam"),
    ],
)
def test_the_command_has_each_flag_once_and_engine_args_win(chat, engine_args, parser):
    deployment = chat(reasoning_parser="auto", engine_args=engine_args)
    [replica] = moorage.plan(deployment, cluster("H100")).replicas
    argv = engine_of(replica).command(replica, deployment.models["chat"], Site("vllm", "m", "127.0.0.1", 1)).argv
    values = [[argv[at + 1] for at, word in enumerate(argv) if word.startswith(flag)] for flag in ("--tool", "--reas")]
    assert (replica.tool_call_parser, values) == (parser, [[parser], ["qwen3"]])
    assert sum(word.startswith("--enable-auto") for word in argv) == 1


@pytest.mark.parametrize("target", ["lws", "compose", "ray-serve"])
def test_an_export_carries_the_parsers_and_its_import_has_them_as_keys(chat, target, tmp_path):
    file = tmp_path / "exported.yaml"
    file.write_text(moorage.export(chat(reasoning_parser="auto"), target, cluster("H100")).text)
    assert re.search("enable.auto.tool.choice", file.read_text())
    file.write_text(import_deployment([str(file)], {}).text)
    entry = moorage.load_config(file).models["chat"]
    assert (entry.tool_call_parser, entry.reasoning_parser, entry.engine_args) == ("hermes", "qwen3", {})
