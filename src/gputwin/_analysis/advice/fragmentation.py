"""Free memory that a failed request could not use, and that expandable segments would give it."""

from collections.abc import Iterator

from gputwin._analysis.advice.what_if import Advice
from gputwin._analysis.playback import Playback
from gputwin._analysis.trace import parse_settings
from gputwin._analysis.trials import least_reserved
from gputwin._units import format_size

_SETTING = "expandable_segments:True"


def advise(playback: Playback, least: float) -> Iterator[Advice]:
    """It is named if it saves `least`, or gets past the error."""
    if parse_settings(playback.trace.settings).expandable:
        return
    row = playback.failures[-1]
    reserved, (_, _, request, *_) = playback.reserved[row], playback.trace.rows[row]
    needed = least_reserved(playback, _SETTING, row)
    is_enough = needed + request <= playback.room_at(row)
    if needed < reserved and (is_enough or reserved - needed >= least):
        unused = format_size(reserved - playback.allocated[row])
        yield Advice(
            "fragmentation",
            reserved - needed,
            f"Set PYTORCH_CUDA_ALLOC_CONF={_SETTING}",
            f"{unused} was free at the error, but in pieces too small for the request",
            until_error=True,
        )
