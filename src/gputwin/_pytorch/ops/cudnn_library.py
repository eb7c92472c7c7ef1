"""The installed cuDNN as the rules see it, and the caveats for when it falls short."""

import functools

from gputwin._cudnn import client
from gputwin._cudnn.process import UnavailableError
from gputwin._drivers.virtual.machine import Card
from gputwin._pytorch.compat import Toolkit
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.ops.rules import Target


def library(target: Target) -> client.Cudnn:
    """Nothing is loaded before a question that has not been answered in an earlier run."""
    if found := _for_card(target.card):
        return found
    toolkit = target.profile.toolkit
    raise UnavailableError(
        f"`pip install 'nvidia-cudnn-cu{toolkit.cuda[0]}=={client.spell(toolkit.cudnn[:2])}.*'` "
        "lets gputwin ask cuDNN, which needs no GPU"
    )


def note_unanswered(reason: str, unit: str) -> None:
    caveat("cuDNN workspaces are not counted", unit)
    caveat(f"Without cuDNN's workspaces, the peak may be too low. {reason}")


def note_version(target: Target) -> None:
    """After an answer."""
    used, shipped = library(target).version, _toolkit(target).cudnn[:2]
    if used and used != shipped:
        caveat(
            f"Workspaces are those of cuDNN {client.spell(used)}, which is installed. This torch "
            f"comes with {client.spell(shipped)}, whose own may be larger or smaller"
        )


def _toolkit(target: Target) -> Toolkit:
    return target.profile.toolkit.suited_to(target.card.capability)


@functools.cache
def _for_card(card: Card) -> client.Cudnn | None:
    path = client.find_library()
    return client.Cudnn(path, card) if path else None
