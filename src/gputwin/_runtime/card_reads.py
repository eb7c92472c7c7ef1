"""Noting where a program asks which card it has, so that `fit` can tell if it sizes itself."""

import enum
from typing import Any

from gputwin._drivers.protocol import DeviceProperties
from gputwin._runtime.places import direct_caller, users_frames
from gputwin._runtime.runtime import RUNTIME

# Transformers and diffusers cap a first allocation by the card's size, and free it again.
_WARM_UP = "caching_allocator_warmup"


class Fact(enum.StrEnum):
    MEMORY = enum.auto()
    NAME = enum.auto()
    CAPABILITY = enum.auto()


def note(fact: Fact) -> None:
    """Libraries ask for the name and the capability all the time, so only a user's lines count."""
    place = direct_caller()
    if users_frames([place]) or (fact is Fact.MEMORY and not place[2].endswith(_WARM_UP)):
        RUNTIME.record.note_card_read(fact, *place[:2])


def _noted(field: str, fact: Fact) -> Any:
    index = DeviceProperties._fields.index(field)

    def read(properties: DeviceProperties) -> object:
        note(fact)
        return properties[index]

    return property(read)


class NotedProperties(DeviceProperties):
    """What a program gets from `get_device_properties`."""

    __slots__ = ()
    total_memory = _noted("total_memory", Fact.MEMORY)
    name = _noted("name", Fact.NAME)
    major = _noted("major", Fact.CAPABILITY)
    minor = _noted("minor", Fact.CAPABILITY)

    def __repr__(self) -> str:
        return repr(DeviceProperties(*self))
