"""Whether each server finds its memory, given those that started before it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from moorage.formats.judging.fit import RankFit, fits_of, pays_for_others, settings_of
from moorage.formats.judging.ledger import ANY_CARD, Run, Slot
from moorage.formats.judging.server import Server
from moorage.formats.judging.terms import counted, fault
from moorage.planning.rules import judge_settings
from moorage.sizing.shape import ModelShape
from moorage.sizing.splits import usable_ranks
from moorage.spec.findings import Code, Finding, Severity
from moorage.spec.units import MIB, format_size

LENGTH_STEP = 1024
FEW_SEQUENCES = 16
HIGHEST_SHARE_OFFERED = 0.95
LEAST_CONTEXT_BYTES = 200 * MIB
CHECKS_LENGTH_SINCE = (0, 2, 7)
"""Earlier releases start with any cache, and turn away a request that is too long for it."""


@dataclass
class _Tenants:
    held: int = 0
    shares: list[tuple[str, float]] = field(default_factory=list)

    @property
    def share(self) -> float:
        return sum(share for _, share in self.shares)


def memory_findings(runs: Sequence[Run], *, with_fixes: bool = True) -> Iterator[Finding]:
    cards: defaultdict[Slot, _Tenants] = defaultdict(_Tenants)
    judged = set()
    for run in runs:
        server, others = run.server, [slot.gpu.used_bytes + cards[slot].held for slot in run.slots]
        shape = None if run.slots[0].gpu.card is ANY_CARD else server.shape
        fits = fits_of(server, shape, run.slots, others) if shape else []
        case = id(server.engine), *(slot.gpu.card for slot in run.slots), *others
        if case not in judged:  # Equal replicas would only repeat it.
            judged.add(case)
            yield from _crowding(run, others, fits, cards)
            yield from _shortage(run, shape, fits, with_fixes) if shape else ()
        for rank, slot in enumerate(run.slots if run.stays else ()):
            cards[slot].held += max(fits[rank].held if fits else _usual_hold(server, slot, others[rank]), 0)
            cards[slot].shares.append((server.name, server.share))


def _usual_hold(server: Server, slot: Slot, others: int) -> int:
    return int(slot.gpu.card.total_bytes * server.share) - others * pays_for_others(server.profile, slot.gpu.card)


def _crowding(
    run: Run, others: Sequence[int], fits: Sequence[RankFit], cards: dict[Slot, _Tenants]
) -> Iterator[Finding]:
    server = run.server
    rank = max(range(len(others)), key=lambda rank: others[rank] / run.slots[rank].gpu.card.total_bytes)
    slot, held, fit = run.slots[rank], others[rank], fits[rank] if fits else None
    total, tenants, checks = slot.gpu.card.total_bytes, cards[slot], server.profile.on(slot.gpu.card).checks_free_memory
    outside = fit.memory.context_bytes if fit else 0
    excess = held + int(total * server.share) - total
    if pays_for_others(server.profile, slot.gpu.card) and held:
        starved = fit.spare < 0 if fit else held >= int(total * server.share)
        if not (starved and (excess > 0 or not fit)):
            return
        certain = True
    elif excess + outside * (fit is None or fit.fixed_cache is None) <= 0:
        return
    else:
        # An old release measures nothing first, and gets by while it needs less than its peak.
        certain = (
            excess + min(outside, LEAST_CONTEXT_BYTES) > 0
            if checks
            else excess > (fit.memory.overhead_bytes if fit else 0)
        )
    term, most = server.engine.term("gpu_memory_utilization"), (total - held - outside) * 100 // total / 100
    fixes = [f"set {term} to at most {most:g}"] if most >= 0.1 else []
    if tenants.shares:
        listed = ", ".join(f"{name} {share:g}" for name, share in [*tenants.shares[:8], (server.name, server.share)])
        message = (
            f"the engines on {slot} ask for {tenants.share + server.share:.0%} of its memory\n"
            f"Each takes its {term} of the whole card, whatever part of the card it was given: {listed}. "
            "Each also holds a CUDA context outside its share."
        )
        fixes += [f"give each a {term} so that they add up to 0.9 or less", "or give them different cards"]
    elif held:
        message = (
            f"{server.name} asks for {server.share:.0%} of {slot}, where other processes hold {held / total:.0%}\n"
            f"A share is of the whole {format_size(total)}, and {format_size(max(total - held, 0))} is free."
        )
        fixes.append("stop the other processes, or use another card")
    else:
        message = (
            f"a share of {server.share:g} leaves too little of the {slot.gpu.card.name}\n"
            f"The engine takes about {format_size(outside)} more outside its share, such as for its CUDA context."
        )
    where = server.engine.locate("gpu_memory_utilization")
    yield fault(Code.GPU_OVERCOMMITTED, server.name, where, message, *fixes, certain=certain)


def _shortage(run: Run, shape: ModelShape, fits: Sequence[RankFit], with_fixes: bool) -> Iterator[Finding]:
    server = run.server
    fit = min(fits, key=lambda fit: (fit.weights <= fit.room, fit.spare >= 0, fit.spare - fit.memory.margin_bytes))
    if fit.is_safe:
        return
    too_heavy = fit.weights > (fit.budget if fit.fixed_cache is None else fit.room) or not fit.need
    certain = fit.spare < 0 and (fit.left <= 0 or server.profile.release >= CHECKS_LENGTH_SINCE)
    card, length = fit.slot.gpu.card, settings_of(server, shape, fit.slot.gpu.card).max_model_len
    alike = all(slot.gpu.card == card for slot in run.slots)
    place = f"{len(fits)} x {card.name}" if alike else f"the {card.name} among its {len(fits)} cards"
    message = f"{server.name} {'does not fit' if fit.spare < 0 else 'only just fits'} on {place}\n"
    message += _arithmetic(server, fit, length, too_heavy)
    key = "tensor_parallel_size" if too_heavy else "max_model_len"
    fixes = list(_remedies(run, shape, [each.others for each in fits], length)) if with_fixes else []
    code = Code.WEIGHTS_DO_NOT_FIT if too_heavy else Code.KV_CACHE_TOO_SMALL
    where = server.engine.locate(key if key in server.engine.options else "model")
    fixes = fixes or ["use larger cards or more of them; `moorage import` and `moorage plan` find a layout"]
    yield fault(code, server.name, where, message, *fixes, certain=certain)


def _arithmetic(server: Server, fit: RankFit, length: int, too_heavy: bool) -> str:
    room = f"{format_size(max(fit.room, 0))}"
    if fit.fixed_cache is None:
        room += f" ({server.share:g} of the card"
        room += (
            f", less the {format_size(fit.others)} that other processes hold, which vLLM {server.profile.version} counts)"
            if fit.room < fit.budget
            else ")"
        )
    text = f"A rank holds {format_size(fit.weights)} of weights and {format_size(fit.memory.overhead_bytes)} of working memory out of {room}."
    if too_heavy:
        return text
    fixed = "" if fit.fixed_cache is None else f" for a cache that is fixed at {format_size(fit.fixed_cache)}"
    own = "" if server.model.max_model_len else ", the model's own length,"
    text += f" That leaves {format_size(max(fit.left, 0))}{fixed}, and one request of {length:,} tokens{own} takes {format_size(fit.need)}."
    return text + (f" The estimate may be {format_size(fit.memory.margin_bytes)} out." if fit.spare >= 0 else "")


def _remedies(run: Run, shape: ModelShape, others: list[int], length: int) -> Iterator[str]:
    """Each has been tried, and is enough alone."""
    server, term, card = run.server, run.server.engine.term, run.slots[0].gpu.card

    def works(times: int = 1, **settings: object) -> bool:
        changed = server.changed(**settings)
        slots, held = (
            [each for each in run.slots for _ in range(times)],
            [each for each in others for _ in range(times)],
        )
        refusals = judge_settings(server.name, shape, server.profile, settings_of(changed, shape, card), card)
        if any(each.severity is Severity.ERROR and each.location.path in settings for each in refusals):
            return False
        fits = fits_of(changed, shape, slots, held)
        spills = any(
            not fit.pays_for_others
            and fit.others + fit.budget + fit.memory.context_bytes > fit.slot.gpu.card.total_bytes
            for fit in fits
        )
        return all(fit.is_safe for fit in fits) and not ("gpu_memory_utilization" in settings and spills)

    lengths = range(LENGTH_STEP, length, LENGTH_STEP)
    if safe := bisect_left(lengths, True, key=lambda each: not works(max_model_len=each)):
        yield f"set {term('max_model_len')} to {lengths[safe - 1]}"
    if works(max_num_seqs=FEW_SEQUENCES):
        yield f"set {term('max_num_seqs')} to {FEW_SEQUENCES}, which takes less working memory"
    shares = (percent / 100 for percent in range(int(server.share * 100) + 1, int(HIGHEST_SHARE_OFFERED * 100) + 1))
    if share := next((each for each in shares if works(gpu_memory_utilization=each)), None):
        yield f"set {term('gpu_memory_utilization')} to {share:g}"
    now = server.model.tensor_parallel_size or 1
    larger = (
        each
        for each in usable_ranks(shape, server.profile, settings_of(server, shape, card))
        if each > now and each % now == 0
    )
    if ranks := next((each for each in larger if works(each // now, tensor_parallel_size=each)), None):
        yield f"set {term('tensor_parallel_size')} to {ranks}, on {counted(len(run.slots) * ranks // now, 'such card')}"
    if not (shape.quantization or server.model.quantization) and works(quantization="fp8"):
        yield f"set {term('quantization')} to fp8, which changes the model's answers a little"
