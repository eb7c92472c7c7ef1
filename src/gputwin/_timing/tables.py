"""The fitted numbers, which `make time-model` writes: each measured card's, and shared ones."""

import functools
import os

from gputwin import _disk

FOLDER = os.path.dirname(__file__)


def read(name: str) -> list[dict[str, str]]:
    return _disk.read_tsv(os.path.join(FOLDER, name))


@functools.cache
def measured_cards() -> dict[str, dict[str, float]]:
    """By the card's id. A number that its measurements do not tell is left out."""
    return {
        row["card"]: {name: float(row[name]) for name in list(row)[1:] if row[name] != "-"}
        for row in read("measured.tsv")
    }


@functools.cache
def constants() -> dict[str, float]:
    return {row["name"]: float(row["value"]) for row in read("constants.tsv")}
