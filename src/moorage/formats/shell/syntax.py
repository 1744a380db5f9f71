"""Reads a script's tokens into its shape."""

import re
from collections.abc import Callable

from moorage.formats.shell.nodes import Block, Case, Chain, For, Function, If, Loop, Node, Simple
from moorage.formats.shell.tokens import Token, tokens_in
from moorage.formats.words import Word
from moorage.spec.document import MAX_DEPTH
from moorage.spec.findings import Code, InputError, error


def parse(script: Word) -> Block:
    return _Parser(script).block("")


class _Parser:
    def __init__(self, script: Word) -> None:
        self._tokens = tokens_in(script)[::-1]
        self._end = Token(self._tokens[0].word.saying("") if self._tokens else script.saying(""), operator=True)
        self._depth = 0

    def block(self, *ends: str) -> Block:
        """Up to one of `ends`, which is left for the caller."""
        body = []
        while self._skip("\n", ";") not in ends:
            if not self._tokens:
                raise self._wrong(f"the script ends where {ends[-1]!r} should follow")
            body.append(self._chain())
        return Block(body)

    def _peek(self) -> Token:
        return self._tokens[-1] if self._tokens else self._end

    def _take(self, *wanted: str) -> Token | None:
        return self._tokens.pop() if self._tokens and (not wanted or self._peek().text in wanted) else None

    def _skip(self, *texts: str) -> str:
        while self._take(*texts):
            pass
        return self._peek().text

    def _word(self) -> Word:
        if self._peek().operator:
            raise self._wrong(f"unexpected {self._peek().text or 'end'!r} in the script")
        return self._tokens.pop().word

    def _until(self, end: str) -> Block:
        body = self.block(end)
        self._take()
        return body

    def _words_until(self, *ends: str) -> list[Word]:
        words = []
        while (token := self._take()) and token.text not in ends:
            words += [] if token.operator else [token.word]
        return words

    def _wrong(self, message: str, code: Code = Code.INVALID_INPUT) -> InputError:
        return InputError(error(code, message, location=self._peek().word.at()))

    def _nested(self, read: Callable[[], Node]) -> Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._wrong(f"nested deeper than the limit of {MAX_DEPTH}", Code.LIMIT_EXCEEDED)
        node = read()
        self._depth -= 1
        return node

    def _chain(self) -> Chain:
        links = [("", self._nested(self._command))]
        while operator := self._take("&&", "||", "|", "|&"):
            self._skip("\n")
            links.append((operator.text, self._nested(self._command)))
        return Chain(links, background=bool(self._take("&")))

    def _command(self) -> Node:
        readers: dict[str, Callable[[], Node]] = {
            "if": self._if,
            "while": lambda: Loop(self._until("do"), self._until("done"), until=False),
            "until": lambda: Loop(self._until("do"), self._until("done"), until=True),
            "for": self._for,
            "case": self._case,
            "function": lambda: self._function(self._word()),
            "{": lambda: self._until("}"),
            "(": lambda: Block(self._until(")").body, subshell=True),
        }
        if not (keyword := self._take(*readers)):
            return self._simple()
        node = readers[keyword.text]()
        while self._redirect(Simple()):
            pass
        return node

    def _if(self) -> Node:
        condition, then = self._until("then"), self.block("elif", "else", "fi")
        if self._take("elif"):
            return If(condition, then, self._nested(self._if))
        self._take("else")
        return If(condition, then, self._until("fi"))

    def _for(self) -> Node:
        name = self._word()
        return For(name, self._words_until("do")[1:], self._until("done"))

    def _case(self) -> Node:
        subject, arms = self._word(), []
        self._words_until("in")
        while self._skip("\n", ";;", ";;&") not in ("esac", ""):
            arms.append((self._words_until(")"), self.block(";;", ";;&", "esac")))
        self._take()
        return Case(subject, arms)

    def _function(self, name: Word) -> Node:
        if self._take("("):
            self._take(")")
        self._skip("\n")
        return Function(name.text, self._nested(self._command))

    def _simple(self) -> Node:
        command = Simple()
        while self._redirect(command):
            pass
        while not self._peek().operator:
            command.words.append(word := self._word())
            if word.text == "[[":
                command.words += self._test()
            elif self._peek().text == "(" and re.fullmatch(r"\w+\+?=", word.text):
                command.items = self._words_until(")")
            elif self._peek().text == "(" and len(command.words) == 1:
                return self._function(word)
            while self._redirect(command):
                pass
        if not (command.words or command.output):
            self._word()
        return command

    def _test(self) -> list[Word]:
        """Inside `[[ ]]`, operators are words."""
        words = []
        while (token := self._take()) and token.text != "]]":
            words.append(token.word)
        return words

    def _redirect(self, command: Simple) -> bool:
        token = self._peek()
        if not (token.operator and re.search("[<>]", token.text)):
            return False
        self._take()
        target = self._word()
        if token.document:
            command.document, command.literal_document = token.document, bool(re.search(r"""['"\\]""", target.text))
        if token.text == ">":
            command.output = target
        return True
