"""A card that a TOML file describes. `gputwin calibrate` writes one, and so can a person."""

import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gputwin._drivers.virtual import peaks
from gputwin._drivers.virtual.card_table import CAPABILITIES, Card
from gputwin._units import GIB, KIB, MIB, parse_size

SUFFIX = ".toml"
_LARGEST_FILE = 64 * KIB
_REQUIRED = "memory", "capability", "multiprocessors", "clock_mhz", "bandwidth_gbs"

# The least and the most for each number. They catch a figure in the wrong unit.
_COUNTS = {"multiprocessors": (1, 1024), "nvlinks": (0, 64)}
_FACTS = {"clock_mhz": (100, 10_000), "watts": (5, 10_000)}
_RATES = {
    "bandwidth_gbs": (10, 100_000),
    "float32_tflops": (0.1, 10_000),
    "float16_tflops": (0.1, 100_000),
    "pcie_gbs": (0.1, 2_000),
    "link_gbs": (0.1, 10_000),
    "network_gbs": (0.01, 1_000),
}
_SHARE, _MICROSECONDS = (0.01, 1.5), (0.01, 1_000)
FITTED = {  # As `Fitted` in `_timing/speeds.py`, which explains them.
    **dict.fromkeys(("latency_us", "ramp_us", "split_us", "hop_us"), _MICROSECONDS),
    **dict.fromkeys(("memory", "operands", "float32", "tensor", "link", "pcie"), _SHARE),
    "burst": (0, 1),
    "waves": (0, 1),
    "feed": (1, 1_000),
    "start": (0, 10_000),
    "overlap": (1, 20),
    "store": (0.02, 10),
    "few_rows": (0.2, 5),
    "small_tiles": (0.2, 5),
    "host": (0.05, 50),
}
_SIZES = {
    "memory": ("memory", 64 * MIB),
    "overhead": ("overhead", 0),
    "l2_cache": ("l2_cache", 64 * KIB),
}
_FLAGS = {"peer_access": "peer_access", "measured": "is_measured"}
_KEYS = "like", "name", "capability", *_SIZES, *_COUNTS, *_FACTS, *_RATES, *_FLAGS, "fitted"


def read(path: str, find_listed: Callable[[str], Card]) -> Card:
    """Raises ValueError, with the file's name and the key that is wrong."""
    whole = os.path.abspath(os.path.expanduser(path))
    try:
        with open(whole, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is far too large to describe a card")
        card = parse(
            re.sub(r"\r\n?", "\n", data.decode("utf-8-sig")), os.path.basename(whole), find_listed
        )
    except OSError as error:
        raise ValueError(f"the card file {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the card file {path} has to be saved as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"in the card file {path}, {error}") from None
    return card._replace(path=whole)


def parse(text: str, file_name: str, find_listed: Callable[[str], Card]) -> Card:
    given = _table(text.replace("\N{NO-BREAK SPACE}", " "))  # As pasted from a data sheet.
    _refuse_unknown(given, _KEYS, "")
    fields: dict[str, Any] = {"id": re.sub(r"[^\w.+-]", "_", file_name)}
    fields |= {
        field: _size(given, key, least) for key, (field, least) in _SIZES.items() if key in given
    }
    fields |= {
        key: round(_number(given, key, own))
        for key, own in (_COUNTS | _FACTS).items()
        if key in given
    }
    fields |= {field: _typed(given, key, bool) for key, field in _FLAGS.items() if key in given}
    if "name" in given:
        fields["name"] = _name(given)
    if "capability" in given:
        fields["capability"] = _capability(given["capability"])
    speeds = {key: _number(given, key, limits) for key, limits in _RATES.items() if key in given}
    fitted = _typed(given, "fitted", dict) if "fitted" in given else {}
    _refuse_unknown(fitted, tuple(FITTED), " under [fitted]")
    speeds |= {key: _number(fitted, key, FITTED[key], "fitted.") for key in fitted}
    base = _like(given, find_listed) if "like" in given else _defaults(given, fields, file_name)
    if "bandwidth_gbs" in speeds:
        fields["memory_clock_mhz"] = max(round(speeds["bandwidth_gbs"] * 4000 / base.bus_bits), 1)
    is_same_chip = "like" in given and fields.get("capability", base.capability) == base.capability
    card = base._replace(
        **fields, base=base.id if is_same_chip else "", speeds=tuple(speeds.items())
    )
    _check_together(card, speeds)
    return card


def _table(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("values are nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        lines, place = text.split("\n"), re.search(r"at line (\d+)", str(error))
        line = lines[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise ValueError(
            f"{line.strip()[:80]!r} is not TOML: {error}. Write one key = value on each line, "
            'with text in quotes, as in memory = "24GiB"'
        ) from None


def _refuse_unknown(table: Mapping[str, Any], known: tuple[str, ...], where: str) -> None:
    import difflib

    for key in table:
        if key not in known:
            if where and key in _KEYS:
                hint = "move it above that heading"
            elif not where and key in FITTED:
                hint = "it belongs under [fitted]"
            elif near := difflib.get_close_matches(key.lower(), known, 1):
                hint = f"did you mean `{near[0]}`?"
            else:
                hint = f"the keys are {', '.join(known)}"
            raise ValueError(f"{key[:80]!r} is not a key{where}: {hint}")


def _typed(table: Mapping[str, Any], key: str, kind: type) -> Any:
    if not isinstance(table[key], kind):
        wanted = {bool: "true or false", str: "text in quotes", dict: f"a heading, [{key}]"}[kind]
        raise ValueError(f"`{key}` must be {wanted}, not {table[key]!r}")
    return table[key]


def _name(table: Mapping[str, Any]) -> str:
    name: str = _typed(table, "name", str).strip()
    if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", name) or not (0 < len(name.encode()) < 256):
        raise ValueError("`name` must be one line of 1 to 255 characters")
    return name


def _number(
    table: Mapping[str, Any], key: str, limits: tuple[float, float], prefix: str = ""
) -> float:
    value, (least, most) = table[key], limits
    kinds = (int,) if key in _COUNTS else (int, float)
    if type(value) not in kinds or not least <= value <= most:
        raise ValueError(
            f"`{prefix}{key}` must be a {'whole ' * (key in _COUNTS)}number from {least:,g} to "
            f"{most:,g}, with no quotes or unit, not {value!r}"
        )
    return float(value)


def _size(table: Mapping[str, Any], key: str, least: int) -> int:
    try:
        size = parse_size(table[key])
    except ValueError:
        size = -1
    if not (least <= size <= 1024 * GIB and (size >= 64 * KIB or size == 0)):
        example = "24GiB" if key == "memory" else "64MiB"
        raise ValueError(
            f'`{key}` must be a size with its unit, such as "{example}", or bytes, and at most '
            f"1 TiB, not {table[key]!r}"
        )
    return size


def _capability(value: object) -> tuple[int, int]:
    """As in 8.9, "8.9", "sm_89" or [8, 9]."""
    digits = re.fullmatch(r"(?:sm_?|\[)?(\d\d?)(?:\.|, )?(\d)[a\]]?", str(value).strip().lower())
    if not digits or (capability := (int(digits[1]), int(digits[2]))) not in CAPABILITIES:
        known = ", ".join(f"{major}.{minor}" for major, minor in CAPABILITIES)
        raise ValueError(f"`capability` must be one of {known}, not {value!r}")
    return capability


def _like(table: Mapping[str, Any], find_listed: Callable[[str], Card]) -> Card:
    name = table["like"] if type(table["like"]) is int else _typed(table, "like", str)
    try:
        return find_listed(str(name))
    except ValueError as error:
        raise ValueError(f"`like` must name a listed card: {error}") from None


def _defaults(table: Mapping[str, Any], fields: Mapping[str, Any], file_name: str) -> Card:
    """What is usual for a card of that size and generation."""
    if missing := [key for key in _REQUIRED if key not in table]:
        raise ValueError(
            f"`{'`, `'.join(missing)}` {'is' if len(missing) == 1 else 'are'} missing: give each, "
            'or take the rest from a listed card, as with like = "a100"'
        )
    count, capability = fields["multiprocessors"], fields["capability"]
    has_hbm = capability[1] == 0 and capability[0] < 12
    card = Card(
        id="",
        name=file_name.removesuffix(SUFFIX) or file_name,
        memory=0,
        capability=capability,
        multiprocessors=count,
        l2_cache=count * (400 if capability == (8, 0) or capability >= (8, 9) else 72) * KIB,
        overhead=0,
        clock_mhz=0,
        memory_clock_mhz=0,
        bus_bits=5120 if has_hbm else 256,
        peer_access=not peaks.is_geforce(fields.get("name", file_name)),
        nvlinks=0,
        watts=math.ceil(3.5 * count),
    )
    return card._replace(overhead=40 * MIB + 2 * KIB * count * card.resident_threads)


def _check_together(card: Card, speeds: Mapping[str, float]) -> None:
    if card.overhead >= card.memory:
        raise ValueError("`memory` must be larger than `overhead`, which the CUDA context takes")
    for dtype in "float32", "float16":
        most = peaks.hardware_rate(card, dtype) / 1e12
        if speeds.get(f"{dtype}_tflops", 0) > 1.3 * most:
            raise ValueError(
                f"`{dtype}_tflops` is more than the {most:,.0f} that {card.multiprocessors} such "
                "multiprocessors reach at that clock. A data sheet's figure with sparsity is twice "
                "the dense one"
            )


Facts = Mapping[str, str | int | float | bool]  # A card file's keys.


def spell(facts: Facts, numbers: Mapping[str, float], comments: Sequence[str] = ()) -> str:
    lines = [f"# {comment}" for comment in comments]
    lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in facts.items()]
    lines += ["", "[fitted]", *(f"{key} = {value}" for key, value in numbers.items())]
    return "\n".join(lines) + "\n"
