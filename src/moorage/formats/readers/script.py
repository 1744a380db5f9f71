"""A shell script, or one command line: what it starts on the machine that it is run on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from moorage.formats.form import Container, Deployment, Skipped, joined
from moorage.formats.readers.docker import read_run
from moorage.formats.readers.processes import engine_of, pinned_release
from moorage.formats.shell.launchers import Command
from moorage.formats.words import spelled


def read_commands(commands: Sequence[Command]) -> Deployment:
    version = pinned_release([text for command in commands for text in command.texts])
    return joined(_parts(commands, version)).on_one_machine()


def _parts(commands: Sequence[Command], version: str | None) -> Iterable[Deployment]:
    for command in commands:
        if engine := engine_of(command):
            machine = Container("host", "the machine", engine.location, engines=(replace(engine, version=version),))
            yield Deployment(machines=((machine,),))
        elif container := read_run(command):
            yield container
        elif command.program.endswith(".sh"):
            yield Deployment(skipped=(Skipped(f"the script {spelled(command.texts[0])}", "it is not here"),))
