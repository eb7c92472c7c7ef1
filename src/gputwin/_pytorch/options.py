"""What the launcher asks of a process beyond its GPUs. It says so in the environment."""

import os
from typing import NamedTuple

_VARIABLES = (
    *("GPUTWIN_DRY", "GPUTWIN_STEPS", "GPUTWIN_WORLD_SIZE"),
    *("GPUTWIN_SETTLE_AFTER", "GPUTWIN_REPEATS_AFTER"),
)
MACHINE_VARIABLE = "GPUTWIN_MACHINE"  # Processes with the same value share their GPUs.
# Step 1 creates the optimizer's state, and step 2 is the first to run with it, so both must run.
FIRST_STEPS = 2


class Options(NamedTuple):
    dry: int = 0
    steps: int = 0  # Stop after so many optimizer steps.
    world_size: int = 0  # Pretend to be rank 0 of so many.
    settle_after: int = 0  # Stop once the peak has settled, and no sooner than at this step.
    repeats_after: int = 0  # Later steps are known to repeat earlier ones, so they may be left out.

    @classmethod
    def from_environment(cls) -> "Options":
        return cls(*(int(os.environ.get(name) or 0) for name in _VARIABLES))

    def environment(self) -> dict[str, str]:
        return dict(zip(_VARIABLES, (str(int(value)) for value in self), strict=True))


OPTIONS = Options.from_environment()
