"""Which calls of which sections are wanted."""

from typing import NamedTuple

from tools.recorder.gpu.sections import SECTIONS, Calls
from tools.recorder.target import RecorderError


class Selection(NamedTuple):
    only: list[str]  # Each is a section's name, or `section/text` for the calls that hold the text.
    most: int | None  # Calls of each section.

    def sections(self) -> list[str]:
        named = {word.partition("/")[0] for word in self.only}
        if unknown := named - SECTIONS.keys():
            raise RecorderError(f"{min(unknown)} is not one of {', '.join(SECTIONS)}")
        return [name for name in SECTIONS if name in named or not named]

    def calls(self, section: str, calls: Calls) -> Calls:
        parts = [word.partition("/") for word in self.only]
        texts = [text for name, _, text in parts if name == section] or [""]
        keys = [key for key in calls if any(text in key for text in texts)]
        return {key: calls[key] for key in keys[: self.most]}
