"""What the import finder and the parts of the stand-in for `flash_attn` both have to know."""

import sys

VERSION = "2.8.3"
SWITCH = "GPUTWIN_FLASH_ATTN"  # With 0, a package that is not installed stays missing.


def stand_in_is_imported() -> bool:
    loader = getattr(sys.modules.get("flash_attn"), "__loader__", None)
    return hasattr(loader, "is_stand_in")
