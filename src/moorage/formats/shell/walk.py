"""Follows a script as a shell would, noting each command instead of running it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from moorage.formats.files import Files
from moorage.formats.shell.arithmetic import holds
from moorage.formats.shell.assignments import after_call, after_either, apply_builtin, assign, evaluate
from moorage.formats.shell.expansion import MAX_ITEMS, Variables
from moorage.formats.shell.launchers import ASSIGNMENT, Command, script_of, unwrapped
from moorage.formats.shell.nodes import Block, Case, Chain, For, Function, If, Loop, Node, Simple
from moorage.formats.shell.syntax import parse
from moorage.formats.words import Word, gaps_in, unset, without_variables
from moorage.spec.document import MAX_DEPTH
from moorage.spec.findings import Code, InputError, error

MAX_STEPS = 20_000
MAX_ROUNDS = 64
"""Of one loop. Longer ones wait or retry; they do not start servers."""
Outcome = bool | None
"""Whether a command succeeds; None when only running it would tell."""
_DECLARATIONS = ("export", "local", "readonly", "declare", "typeset")
_COUNTS = re.compile(r"^-[lg][te]$|^\(\(")
_COUNTING = re.compile(r"\(\(\s*(\w+)\s*=([^;]+);\s*\1\s*<(=?)([^;]+);\s*(?:\1\+\+|\+\+\1)\s*\)\)")


def commands_in(script: Word, files: Files, env: Mapping[str, Word] | None = None) -> list[Command]:
    walk = _Walk(files, script)
    walk.shell(Command((), env or {}, files), script, ())
    return walk.commands


def commands_of(words: Sequence[Word], files: Files, env: Mapping[str, Word] | None = None) -> list[Command]:
    """What a command line comes to, when it may itself start a shell."""
    walk = _Walk(files, words[0] if words else Word(""))
    walk.launch(Command(tuple(words), env or {}, files))
    return walk.commands


@dataclass
class _Mood:
    background: bool = False
    doubtful: bool = False
    """Inside a branch that may not be taken."""


class _Walk:
    def __init__(self, files: Files, start: Word) -> None:
        self.commands: list[Command] = []
        self._files, self._at = files, start
        self._variables, self._mood = Variables(), _Mood()
        self._functions: dict[str, Node] = {}
        self._steps = self._depth = 0
        self._ended = self._exports_all = False

    def shell(self, command: Command, script: Word, arguments: Sequence[Word]) -> None:
        outer = self._variables, self._mood
        values = {name: [value] for name, value in command.env.items()}
        self._variables = Variables({**values, "@": list(arguments)}, set(command.env))
        self._mood = _Mood(command.background)
        self._run(self._parsed(script))
        (self._variables, self._mood), self._ended = outer, False

    def launch(self, command: Command) -> None:
        command = unwrapped(command)
        script, arguments = script_of(command)
        if script:
            self.shell(command, script, arguments)
        elif arguments:
            self.commands.append(replace(command, words=arguments))

    def _parsed(self, script: Word) -> Block:
        self._steps += len(script.text) // 16
        return parse(script)

    def _run(self, node: Node) -> Outcome:
        self._steps, self._depth = self._steps + 1 + len(self._variables.values) // 256, self._depth + 1
        if self._steps > MAX_STEPS or self._depth > 2 * MAX_DEPTH:
            message = f"the script goes beyond the limit of {MAX_STEPS:,} steps, or calls itself"
            raise InputError(error(Code.LIMIT_EXCEEDED, message, location=self._at.at()))
        outcome = None if self._ended else self._node(node)
        self._depth -= 1
        return outcome

    def _node(self, node: Node) -> Outcome:
        match node:
            case Simple():
                return self._simple(node)
            case Block():
                return self._block(node)
            case If():
                outcome = self._run(node.condition)
                self._either([node.then] * (outcome is not False) + [node.otherwise] * (outcome is not True))
            case Loop():
                self._loop(node)
            case For():
                self._for(node)
            case Case():
                self._case(node)
            case Function():
                self._functions[node.name] = node.body
        return None

    def _block(self, block: Block) -> Outcome:
        outer, outcome = self._variables, None
        self._variables = outer.copy() if block.subshell else outer
        for chain in block.body:
            outcome = self._chain(chain)
        if block.subshell:
            self._variables, self._ended = outer, False
        return outcome

    def _chain(self, chain: Chain) -> Outcome:
        outer, ended, outcome = self._mood, self._ended, None
        self._mood = replace(outer, background=outer.background or chain.background)
        for operator, node in chain.links:
            if (operator, outcome) in (("&&", False), ("||", True)):
                continue
            unsure = outcome is None and operator in ("&&", "||")
            self._mood.doubtful |= unsure
            outcome = self._run(node)
            outcome = None if unsure else outcome
        self._mood, self._ended = outer, ended if chain.background else self._ended
        return outcome

    def _either(self, branches: Sequence[Node]) -> None:
        """With several, all are followed, and a variable that they disagree on is not known."""
        if len(branches) == 1:
            self._run(branches[0])
            return
        before, outer = self._variables, self._mood
        self._mood, outcomes = replace(outer, doubtful=True), []
        for branch in branches:
            self._variables = before.copy()
            self._run(branch)
            outcomes.append(self._variables)
        self._variables, self._mood = after_either(before, outcomes), outer

    def _loop(self, loop: Loop) -> None:
        """Only a loop that counts is followed beyond its first round; the others wait or restart."""
        counts = any(_COUNTS.search(word.text) for word in _words_of(loop.condition))
        for number in range(MAX_ROUNDS if counts else 1):
            outcome = self._run(loop.condition)
            if outcome is loop.until or (number and outcome is None):
                return
            self._either([loop.body, Block([])][: 2 if outcome is None else 1])

    def _for(self, loop: For) -> None:
        name, values = loop.name.text, self._fields(loop.values)
        if counting := _COUNTING.fullmatch(name):
            name = counting[1]
            first, last = (self._variables.calculate(loop.name.saying(counting[at])) for at in (2, 4))
            numbers = range(int(first), int(last) + len(counting[3]))[:MAX_ROUNDS] if (first + last).isdigit() else ()
            values = [loop.name.saying(str(each)) for each in numbers or [unset(name)]]
        for value in values[:MAX_ROUNDS]:
            self._variables.values[name] = [value]
            self._run(loop.body)

    def _case(self, case: Case) -> None:
        subject = self._variables.text(case.subject)
        matching = [
            body
            for patterns, body in case.arms
            if any(fnmatchcase(without_variables(subject), self._variables.text(each)) for each in patterns)
        ]
        self._either([body for _, body in case.arms] if gaps_in(subject) else matching[:1])

    def _fields(self, words: Sequence[Word]) -> list[Word]:
        fields = [field for word in words for field in self._variables.fields(word)]
        self._steps += len(fields) // 4
        return fields[:MAX_ITEMS]

    def _simple(self, command: Simple) -> Outcome:
        words = command.words
        self._at = words[0] if words else self._at
        declared = bool(words) and words[0].text in _DECLARATIONS
        leading = next((at for at, word in enumerate(words) if not ASSIGNMENT.match(word.text)), len(words))
        if declared or leading == len(words):
            exported = self._exports_all or (declared and (words[0].text == "export" or "-x" in _texts(words)))
            items = None if command.items is None else self._fields(command.items)
            assign(self._variables, words[declared:], items, exported)
            return True
        if words[0].text.startswith("(("):
            return evaluate(self._variables, words[0].saying(words[0].text[2:-2]))
        own = self._variables.copy()
        assign(own, words[:leading], None, exported=True)
        fields = self._fields(words[leading:])
        self._write(command, fields)
        return self._call(fields, own) if fields else True

    def _write(self, command: Simple, fields: Sequence[Word]) -> None:
        """A file that the script writes, such as a config, is there for later commands."""
        text = None
        if (document := command.document) and _texts(fields) == ["cat"]:
            text = (
                document if command.literal_document else document.saying(self._variables.text(document, quoted=True))
            )
        elif _texts(fields[:1]) == ["echo"] or _texts(fields[:2]) == ["printf", "%s"]:
            text = fields[-1]
        if text and command.output:
            self._files = self._files.with_text(self._variables.text(command.output), text)

    def _call(self, fields: list[Word], own: Variables) -> Outcome:
        name, *rest = _texts(fields)
        if name == "!":
            outcome = self._call(fields[1:8], own) if rest and rest[0] != "!" else None
            return None if outcome is None else not outcome
        if name in self._functions:
            self._within(self._functions[name], fields[1:], own)
        elif name in ("[", "[[", "test"):
            return holds(rest[:-1] if name == "[" else rest)
        elif name in ("true", "false", ":"):
            return name != "false"
        elif not self._builtin(name, fields[1:], own):
            self.launch(Command(tuple(fields), own.environment(), self._files, self._mood.background))
        self._ended |= _ends_script(name, rest) and not self._mood.doubtful
        return None

    def _builtin(self, name: str, arguments: list[Word], own: Variables) -> bool:
        texts, values = _texts(arguments), self._variables.values
        if name == "eval" and arguments:
            self._within(self._parsed(arguments[0].saying(" ".join(texts))), values.get("@", []), own)
        elif name in ("source", ".") and arguments:
            if not texts[0].endswith("activate") and (script := self._files.read(texts[0])):
                self._run(self._parsed(script))
        elif name == "set":
            self._exports_all = next(
                (text[0] == "-" for text in texts if re.fullmatch("[-+][a-z]*a[a-z]*", text)), self._exports_all
            )
        else:
            return apply_builtin(self._variables, name, arguments)
        return True

    def _within(self, body: Node, arguments: list[Word], given: Variables) -> None:
        before = self._variables
        self._variables = Variables({**given.values, "@": arguments}, set(given.exported))
        self._run(body)
        self._variables = after_call(before, given, self._variables)


def _words_of(block: Block) -> list[Word]:
    return [word for chain in block.body for _, node in chain.links if isinstance(node, Simple) for word in node.words]


def _ends_script(name: str, arguments: list[str]) -> bool:
    """An exit with an error is passed over: it guards against some other machine or some other arguments."""
    return bool(arguments) if name == "exec" else name == "exit" and arguments in ([], ["0"])


def _texts(words: Sequence[Word]) -> list[str]:
    return [word.text for word in words]
