"""Sentences that the terminal and the page share."""

import math
import re

from gputwin._analysis.advice import Advice
from gputwin._analysis.explanation import Holder, Line, Moment, Tensor
from gputwin._analysis.fit import Fit, Verdict
from gputwin._analysis.origins import Category
from gputwin._analysis.step_time import Time
from gputwin._analysis.study import Failure, Replay, Trial
from gputwin._checks.findings import shorten
from gputwin._reports.report import FINDINGS_EXIT, Device, Found, Report
from gputwin._units import format_duration, format_size


def printable(text: str) -> str:
    """A stranger's text must not move a terminal's cursor, nor fail to encode."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def place(line: Line) -> str:
    if line.file is None:
        return "(no Python stack)"
    return printable(f"{shorten(line.file)}:{line.line}")


def holder_place(holder: Holder) -> str:
    if not holder.before_recording:
        return place(holder.location)
    if holder.location.file is None:
        return "(allocated before recording began)"
    return f"{place(holder.location)} (before recording)"


def detail(line: Line) -> str:
    return printable(line.code or (f"in {line.function}" if line.function else ""))


def finding(found: Found) -> list[str]:
    lines = list(map(printable, found.finding.describe(found.count)))
    if len(found.pids) > 1:
        lines[0] += f", in {len(found.pids)} processes"
    return lines


def fit_notes(fit: Fit) -> list[str]:
    notes = ["~ is from a run on a card of the same family. Name a card with --gpu for its own."]
    if any(card.step_seconds and card.basis != "measured" for card in fit.cards):
        notes.append(
            "* is from the card's data sheet and its relatives, as it has no measurements."
        )
    return notes


def fit_columns(fit: Fit) -> tuple[str, ...]:
    times = ["step"] * _has_times(fit) + ["1,000 steps cost"] * bool(fit.cheapest)
    return "card", "memory", "peak reserved", "headroom", *times, ""


def fit_row(fit: Fit, card: Verdict) -> tuple[str, ...]:
    def size(value: int | None) -> str:
        sign = "-" if value and value < 0 else ""
        return "" if value is None else f"{'~' * card.estimated}{sign}{format_size(abs(value))}"

    verdict = f"fails: {printable(card.failure)}" if card.failure else "does not fit"
    sizes = format_size(card.capacity), size(card.peak_reserved), size(card.headroom)
    step = _with_error(card.step_seconds, card.error or 0) if card.step_seconds else ""
    step += (" " if card.basis == "measured" else "*") * bool(step)
    cost = "" if card.cost_per_1000_steps is None else _money(card.cost_per_1000_steps)
    times = [step] * _has_times(fit) + [cost] * bool(fit.cheapest)
    fits = "fits, and is the cheapest" if card.id == fit.cheapest else "fits"
    return card.id, *sizes, *times, fits if card.fits else verdict


def _has_times(fit: Fit) -> bool:
    return any(card.step_seconds for card in fit.cards)


def _with_error(seconds: float, error: float) -> str:
    return f"{format_duration(seconds)} +/-{error:.0%}"


def _money(amount: float) -> str:
    """In the user's own currency, with at least two digits that are not 0."""
    return f"{amount:,.{max(2, 1 - math.floor(math.log10(amount or 1)))}f}"


def step_time(time: Time) -> str:
    bound = {"gpu": "the GPU", "host": "the host's launches"}.get(time.bound, time.bound)
    return f"{_with_error(time.step_seconds, time.error)} on {time.card}, bound by {bound}"


def time_shares(time: Time) -> str:
    idle = time.step_seconds - time.gpu_seconds - time.communication_seconds
    parts = {
        "computes": time.gpu_seconds,
        "only communicates": time.communication_seconds,
        "is idle": idle,
    }
    notable = {what: part for what, part in parts.items() if part >= time.step_seconds / 200}
    return "The GPU " + ", ".join(f"{what} for {format_duration(s)}" for what, s in notable.items())


def time_basis(time: Time) -> str:
    source = "the card's measurements" if time.basis == "measured" else "the card's data sheet"
    return f"This is predicted for {time.covers}, from {source}"


def name(category: Category) -> str:
    return category.replace("_", " ")


def setting(text: str) -> str:
    return printable(text) or "the default settings"


def outcome(report: Report) -> str:
    if report.seconds is None:
        return "replayed"
    if fit := report.fit:
        if search := fit.search:
            best = f"{search.name}={search.largest} is the largest"
            best = f"no {search.name}" if search.largest is None else best
            return (
                f"{best} from {search.low} to {search.high} {'that ' * fit.fits}fits {fit.chosen}"
            )
        cheapest = f"; the cheapest that fits is {fit.cheapest}" * bool(fit.cheapest)
        return f"{'fits' if fit.fits else 'does not fit'} {fit.chosen}{cheapest}"
    if report.signal:
        return f"killed by {report.signal}"
    if (errors := report.errors()) and report.exit_code == FINDINGS_EXIT:
        return f"found {errors} error{'s' if errors > 1 else ''}"
    return f"failed with exit code {report.exit_code}" if report.exit_code else "finished"


def circumstances(report: Report) -> str:
    if report.seconds is None:
        return printable(report.source)
    if report.fit:
        return ""
    processes = len(report.processes)
    users = (
        ", which nothing used"
        if not processes
        else f", used by {processes} processes"
        if processes > 1
        else ""
    )
    return (
        f"after {report.seconds:.1f} s on {len(report.devices)} virtual "
        f"{report.devices[0].name}{users}"
    )


def shares(moment: Moment) -> str:
    parts = sorted(moment.categories.items(), key=lambda item: -item[1])
    return (
        ", ".join(f"{name(category)} {format_size(size)}" for category, size in parts if size)
        or "nothing"
    )


def tensor(block: Tensor) -> str:
    """As in `float32[4, 1000, 32000] from aten::mm`."""
    what = "a buffer" if block.shape is None else f"{block.dtype}{list(block.shape)}"
    return printable(f"{what} from {block.operator}")


def module_groups(moment: Moment) -> list[tuple[str, int]]:
    """Largest first, with a stack's layers added up, as in `model.layers.*.mlp`."""
    groups: dict[str, dict[str, int]] = {}
    for path, size in moment.modules.items():
        groups.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", path), {})[path] = size
    totals = [
        (printable(pattern if len(own) > 1 else next(iter(own))), sum(own.values()))
        for pattern, own in groups.items()
    ]
    return sorted(totals, key=lambda total: -total[1])


def before_recording(moment: Moment) -> str:
    text = f"{format_size(moment.before_recording)} was allocated before recording began"
    if not (stackless := moment.categories[Category.BEFORE_RECORDING]):
        return text
    part = "it" if stackless == moment.before_recording else f"{format_size(stackless)} of it"
    return (
        f"{text}, and {part} has no stack: call _record_memory_history() before building the "
        "model, with enough max_entries"
    )


def unused(moment: Moment) -> str:
    parts = {
        "fragmentation": moment.fragmentation,
        "cached": moment.cached,
        "awaiting streams": moment.awaiting_streams,
    }
    return (
        ", ".join(f"{label} {format_size(size)}" for label, size in parts.items() if size)
        or "nothing"
    )


def request(failure: Failure) -> str:
    times = f" ({failure.count} times)" if failure.count > 1 else ""
    held = f"{format_size(failure.memory.allocated)} of {format_size(failure.available)}"
    return f"{format_size(failure.requested)} did not fit beside {held}{times}"


def remedy(failure: Failure) -> str:
    if failure.fits_with:
        first = failure.fits_with[0]
        chosen = f"PYTORCH_CUDA_ALLOC_CONF={setting(first)}" if first else setting(first)
        return f"a replay gets past this with {chosen}"
    short = failure.memory.allocated + failure.requested - failure.available
    if short > 0:
        return f"no setting can help: the program needs at least {format_size(short)} more"
    return "the bytes were there, but none of the settings tried gets past this"


def advice(one: Advice) -> str:
    saves = f"saves about {format_size(one.saves)}" + " up to the error" * one.until_error
    return printable(f"{one.change}: that {saves}. {one.reason}.")


def fidelity(replay: Replay) -> str:
    return f"{replay.reproduced:,} of {replay.placements:,} placements reproduced"


def trial_note(trial: Trial) -> str:
    notes = ["recorded"] * trial.recorded + ["gets past the error"] * trial.gets_past
    return f"({', '.join(notes)})" if notes else ""


def verdict(device: Device, replay: Replay) -> str:
    where = f" on {device.name}" if device.capacity else ""
    if replay.best is None:
        return f"no setting tried fits{where}"
    best, alone = replay.best, len(replay.trials) == 1
    if best.gets_past:
        return (
            f"gets past the failed request{where} at {format_size(best.peak_reserved)} with "
            f"{setting(best.alloc_conf)}, but what the program would allocate next is not recorded"
        )
    lead = f"fits{where}" if alone and where else "reserved" if alone else f"least reserved{where}"
    return f"{lead}: {format_size(best.peak_reserved)} with {setting(best.alloc_conf)}"
