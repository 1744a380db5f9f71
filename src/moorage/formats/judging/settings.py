"""Whether vLLM accepts a server's settings: the planner's rules, and those for options that only others use."""

from collections.abc import Iterable, Iterator

from moorage.formats.form import Skipped
from moorage.formats.judging.fit import PARTITION, settings_of, written_stages
from moorage.formats.judging.server import Server
from moorage.formats.judging.terms import fault, translated
from moorage.formats.options import is_on
from moorage.planning.rules import judge_settings
from moorage.sizing.settings import Settings
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Card
from moorage.spec.engine_args import unmodelled_memory
from moorage.spec.findings import Code, Finding

_SPLIT_FURTHER = ("decode_context_parallel_size", "prefill_context_parallel_size")


def settings_findings(server: Server, cards: Iterable[Card]) -> Iterator[Finding]:
    if (shape := server.shape) is None:
        return
    stretched = is_on(server.engine.variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN"))
    for card in dict.fromkeys(cards):
        settings = settings_of(server, shape, card)
        for finding in judge_settings(server.name, shape, server.profile, settings, card):
            if not (stretched and finding.code is Code.CONTEXT_BEYOND_MODEL):
                yield translated(finding, server.engine)
        yield from _step(server, settings)
    yield from _stages(server, shape)


def _step(server: Server, settings: Settings) -> Iterator[Finding]:
    tokens, term = server.model.max_num_batched_tokens, server.engine.term
    if tokens and not settings.chunked_prefill and tokens < settings.max_model_len:
        why = f"vLLM {server.profile.version} reads a prompt in one step, here up to {settings.max_model_len:,} tokens."
        fixes = [f"raise it to {settings.max_model_len}, or leave it out", f"set {term('max_model_len')} to {tokens}"]
    elif tokens and tokens < (server.model.max_num_seqs or 0):
        why, fixes = "A step holds a token for each sequence.", [f"set {term('max_num_seqs')} to at most {tokens}"]
    else:
        return
    message = f"{server.name}: vLLM refuses a {term('max_num_batched_tokens')} of {tokens:,}\n{why}"
    yield fault(Code.INVALID_INPUT, server.name, server.engine.locate("max_num_batched_tokens"), message, *fixes)


def _stages(server: Server, shape: ModelShape) -> Iterator[Finding]:
    written, stages = written_stages(server), server.model.pipeline_parallel_size or 1
    if written is not None and (len(written), sum(written)) != (stages, shape.layers):
        message = f"{PARTITION} does not split the {shape.layers} layers of {server.name} into {stages} stages"
        advice = f"give one number for each stage, adding up to {shape.layers}, or leave it out"
        yield fault(Code.INVALID_INPUT, server.name, server.engine.locate(PARTITION), message, advice)


def splits_further(server: Server) -> bool:
    return any(server.number(option, 1) > 1 for option in _SPLIT_FURTHER)


def unmodelled(server: Server) -> Iterator[Skipped]:
    if server.shape is None:
        yield Skipped(f"{server.name}: its weights and memory", "Moorage does not read GGUF")
    for name in unmodelled_memory({name: option.value for name, option in server.engine.options.items()}):
        yield Skipped(f"{server.name}: the memory that {server.engine.term(name)} takes", "Moorage does not model it")
