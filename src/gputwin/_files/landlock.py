"""Having the kernel refuse writes outside some folders, which needs no privileges."""

import contextlib
import ctypes
import os
import stat
import struct

from gputwin._system import call_libc

_SYS_CREATE_RULESET, _SYS_ADD_RULE, _SYS_RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_FOLDER = 0x3FF0  # From LANDLOCK_ACCESS_FS_REMOVE_DIR to _REFER.


def writable_only(paths: list[str]) -> int | None:
    """A descriptor of the rules, or None if this kernel cannot apply them."""
    try:
        version = call_libc("syscall", _SYS_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)
    except OSError:
        return None
    if version < 2:  # The first version forbids every rename from one folder to another.
        return None
    to_file = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    handled = struct.pack("Q", to_file | _CHANGE_FOLDER)
    rules = call_libc("syscall", _SYS_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    for path in paths:
        with contextlib.suppress(OSError):  # A pipe takes no rule, and needs none.
            descriptor = os.open(path, os.O_PATH)
            try:
                is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
                rule = struct.pack("=Qi", to_file | _CHANGE_FOLDER * is_folder, descriptor)
                call_libc("syscall", _SYS_ADD_RULE, rules, _PATH_BENEATH, rule, 0)
            finally:
                os.close(descriptor)
    return rules


def restrict_this_process(rules: int) -> None:
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    call_libc("syscall", _SYS_RESTRICT_SELF, rules, 0)
