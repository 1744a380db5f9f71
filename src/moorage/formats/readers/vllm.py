"""`vllm serve`, `python -m vllm.entrypoints...`, and the config file that either can name."""

import re
from collections.abc import Sequence
from dataclasses import replace

from moorage.formats.files import Files, not_here
from moorage.formats.form import Container, Deployment, Engine, Option
from moorage.formats.options import SIZING_OPTIONS, options_in, options_of
from moorage.formats.shell.launchers import Command
from moorage.formats.tree import Tree, trees_in
from moorage.formats.words import Word, gaps_in, require_known
from moorage.spec.document import plain_key

_MODULE = re.compile(r"vllm[./]entrypoints[./](openai[./])?api_server(\.py)?$")


def engine_started_by(command: Command) -> Engine | None:
    texts = command.texts
    if command.program.startswith("python") or (texts[1:2] == ["-m"] and gaps_in(texts[0])):
        module = next((at for at, text in enumerate(texts) if re.search(r"(^|/)vllm([./]|$)", text) and at), None)
        if module and _MODULE.search(texts[module]):
            return engine_with(command.words[module + 1 :], command, command.words[module])
        if module and texts[module + 1 :][:1] == ["serve"]:
            return engine_with(command.words[module + 2 :], command, command.words[module])
    if command.program == "vllm" and texts[1:2] == ["serve"]:
        return engine_with(command.words[2:], command, command.words[0])
    return None


def engine_with(arguments: Sequence[Word], command: Command, program: Word) -> Engine | None:
    options = options_in(arguments)
    if "help" in options or "h" in options:
        return None
    if config := options.pop("config", None):
        name = next((word for word in arguments if word.text.endswith(str(config.value))), program)
        options = _in_config(name.saying(str(config.value)), command.files) | options
    return Engine(program.at(), options, command.env, command.files, foreground=not command.background)


def _in_config(name: Word, files: Files) -> dict[str, Option]:
    text = files.read(require_known(name.text, "--config", name.at()))
    if text is None:
        raise not_here("the config file", name)
    return next(map(options_of, trees_in(text)), {})


def is_config(document: Tree) -> bool:
    if not isinstance(document.data, dict) or document.has("models", "services", "applications", "engine_config"):
        return False
    names = set(map(plain_key, document.data))
    return bool(names & {*SIZING_OPTIONS}) or (
        isinstance(document["model"].data, str) and names <= {"model", "host", "port"}
    )


def read_config(document: Tree, files: Files) -> Deployment:
    if not document["model"]:
        advice = f"give the command too: moorage check -- vllm serve MODEL --config {document.origin.file}"
        raise document.invalid("it is a config of vLLM that names no model", advice)
    here = document["model"].location
    engine = Engine(here, options_of(document), files=files, prefix="")
    engine = replace(engine, terms={name: name.replace("_", "-") for name in SIZING_OPTIONS})
    return Deployment(machines=((Container("host", "the machine", here, engines=(engine,)),),))
