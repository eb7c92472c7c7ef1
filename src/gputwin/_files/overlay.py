"""A copy-on-write view that the kernel enforces: overlay mounts in a mount namespace of its own."""

import contextlib
import ctypes
import json
import os
import stat
import struct
from collections.abc import Iterator
from typing import Any

from gputwin._files.changes import Change, Kind, compare, is_folder, list_folder
from gputwin._files.mounts import is_within, read_mounts
from gputwin._files.renames import MOUNTS_VARIABLE
from gputwin._system import call_libc

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # CLONE_NEWNS and CLONE_NEWUSER.
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000  # MS_BIND, MS_REC and MS_PRIVATE.
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _DETACH = 442, -100, 0x8000, 2
_READ_ONLY = struct.pack("4Q", 1, 0, 0, 0)  # A `mount_attr` that sets MOUNT_ATTR_RDONLY.
_KERNELS_OWN = "/proc", "/sys", "/dev"
_SYSTEMS_OWN = "/run", "/boot", "/snap", "/var/lib", "/var/snap"  # These may be left read-only.


class Overlay:
    """Raises OSError where the kernel, or the layout of the mounts, does not allow it."""

    def __init__(self, folder: str, shared: str, places: list[str], move_folders: bool) -> None:
        """`shared` is not copied on write. `places` are where the program is likely to write.

        With `move_folders`, the kernel renames existing folders where it can, but then their
        contents are not among the changes.
        """
        self.environment = {MOUNTS_VARIABLE: json.dumps(list(read_mounts()))}
        self.caveats: list[str] = []
        self._cwd = os.getcwd()
        self._attributes = _attribute_namespace(folder, trusted=move_folders)
        answers, answer = os.pipe()
        held, hold = os.pipe()
        if not (pid := os.fork()):
            try:
                os.close(hold)
                builder = _Builder(folder, places, self._attributes)
                with open(answer, "w") as pipe:
                    json.dump(builder.try_build(shared), pipe)
                os.read(held, 1)  # The namespaces last while a process or a descriptor holds them.
            finally:
                os._exit(0)
        os.close(answer)
        os.close(held)
        try:
            with open(answers) as pipe:
                built = json.loads(pipe.read() or '{"error": "a security policy forbids them"}')
            if "error" in built:
                raise OSError(built["error"])
            self._layers: dict[str, str] = built["layers"]
            self._namespaces = [os.open(f"/proc/{pid}/ns/{n}", os.O_RDONLY) for n in built["new"]]
        finally:
            os.close(hold)
            os.waitpid(pid, 0)

    def enter(self) -> None:
        for namespace in self._namespaces:
            call_libc("setns", namespace, 0)
        os.chdir(self._cwd)

    def close(self) -> None:
        while self._namespaces:
            os.close(self._namespaces.pop())

    def changes(self) -> list[Change]:
        layers = self._layers.items()
        return [change for path, upper in layers for change in self._within(upper, path, False)]

    def _within(self, upper: str, folder: str, emptied: bool) -> Iterator[Change]:
        names = list_folder(upper)
        if emptied and is_folder(folder):
            gone = sorted(set(list_folder(folder)) - set(names))
            yield from (Change(os.path.join(folder, name), Kind.REMOVED) for name in gone)
        for name in names:
            copy, path = os.path.join(upper, name), os.path.join(folder, name)
            if stat.S_ISCHR(os.lstat(copy).st_mode):  # A whiteout.
                yield Change(path, Kind.REMOVED)
                continue
            yield from compare(copy, path)
            if is_folder(copy):
                moved, opaque = self._attribute(copy, "redirect"), self._attribute(copy, "opaque")
                if not moved:
                    yield from self._within(copy, path, emptied or opaque == b"y")

    def _attribute(self, path: str, name: str) -> bytes:
        try:
            return os.getxattr(path, f"{self._attributes}.overlay.{name}")
        except OSError:
            return b""


def _attribute_namespace(folder: str, trusted: bool) -> str:
    """An overlay keeps its notes in extended attributes. Only root may set trusted ones."""
    for namespace in ["trusted"] * trusted + ["user"]:
        with contextlib.suppress(OSError):
            os.setxattr(folder, f"{namespace}.gputwin", b"")
            return namespace
    raise OSError("the temporary folder has no extended attributes")


class _Builder:
    """Makes a second root, in which each folder is an overlay or read-only, and moves there."""

    def __init__(self, folder: str, places: list[str], attributes: str) -> None:
        self._folder, self._places = folder, places
        self._root = os.path.join(folder, "root")
        self._options = "userxattr" if attributes == "user" else "redirect_dir=on"
        self._mounts = read_mounts()
        self._layers: dict[str, str] = {}
        self._tries = 0

    def try_build(self, shared: str) -> dict[str, Any]:
        try:
            cwd, namespaces = os.getcwd(), self._unshare()
            os.mkdir(self._root)
            for point in sorted(self._mounts):
                self._add(point)
            for path in _sockets():  # An overlay has other inodes, which nobody listens on.
                with contextlib.suppress(OSError):
                    _mount(path, self._root + path, _BIND)
            _mount(shared, self._root + shared, _BIND)
            os.chdir(self._root)
            call_libc("pivot_root", b".", b".")
            call_libc("umount2", b".", _DETACH)
            os.chdir(cwd)
        except OSError as error:
            return {"error": error.strerror or str(error)}
        return {"new": namespaces, "layers": self._layers}

    def _unshare(self) -> list[str]:
        user, group, namespaces = os.geteuid(), os.getegid(), ["mnt"]
        try:
            call_libc("unshare", _NEW_MOUNTS)
        except PermissionError:
            for place in self._places:
                owner = os.stat(place)
                ours = (owner.st_uid, owner.st_gid) == (user, group)
                if not ours and os.access(place, os.W_OK) and not owner.st_mode & stat.S_ISVTX:
                    # A user namespace knows one user and one group, and cannot copy others' files.
                    raise OSError(f"{place} belongs to another user or group") from None
            call_libc("unshare", _NEW_USERS | _NEW_MOUNTS)
            maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1"}
            for name, text in (maps | {"gid_map": f"{group} {group} 1"}).items():
                with open(f"/proc/self/{name}", "w") as file:
                    file.write(text)
            namespaces.insert(0, "user")
        _mount("none", "/", _RECURSIVE | _PRIVATE)
        return namespaces

    def _add(self, point: str) -> None:
        mount = self._mounts[point]
        if point in _KERNELS_OWN:
            _mount(point, self._root + point, _BIND | _RECURSIVE)
        elif is_within(point, *_KERNELS_OWN) and not is_within(point, "/dev/shm"):
            pass
        elif mount.type == "autofs":
            raise OSError(f"{point} is mounted on demand")
        elif mount.writable and os.path.isdir(point):
            self._cover(point)
        elif os.path.exists(point):
            self._bind_read_only(point)

    def _cover(self, folder: str) -> None:
        # Without privileges, the kernel refuses a folder that has mounts under it.
        has_mounts = any(is_within(p, folder) and p != folder for p in self._mounts)
        try:
            if os.access(folder, os.X_OK):
                self._mount_overlay(folder)
                return
        except OSError as error:
            harmless = has_mounts and not os.access(folder, os.W_OK)
            if not (harmless or is_within(folder, *_SYSTEMS_OWN)):
                raise OSError(f"{folder} cannot be overlaid: {error.strerror}") from None
        self._bind_read_only(folder)
        for path in (os.path.join(folder, name) for name in list_folder(folder) if has_mounts):
            if path not in self._mounts and is_folder(path):
                self._cover(path)

    def _mount_overlay(self, folder: str) -> None:
        self._tries += 1
        upper, work = (os.path.join(self._folder, f"{name}{self._tries}") for name in "uw")
        os.mkdir(work)
        # The kernel cannot copy a folder whose owner the namespace does not know, such as /home.
        for place in folder, *(place for place in self._places if is_within(place, folder)):
            _copy_folders(place, folder, upper)
        # Descriptors spare the options any commas and colons in the names.
        layers = [os.open(path, os.O_PATH) for path in (folder, upper, work)]
        options = "lowerdir={},upperdir={},workdir={}".format(
            *(f"/proc/self/fd/{n}" for n in layers)
        )
        try:
            options += f",{self._options},index=off,metacopy=off"
            _mount("overlay", self._root + folder, 0, "overlay", options)
        finally:
            for descriptor in layers:
                os.close(descriptor)
        if os.statvfs(self._root + folder).f_flag & os.ST_RDONLY:
            raise OSError(0, "the temporary folder cannot hold an overlay")
        self._layers[folder] = upper

    def _bind_read_only(self, path: str) -> None:
        _mount(path, target := self._root + path, _BIND | _RECURSIVE)
        arguments = _AT_FDCWD, os.fsencode(target), _AT_RECURSIVE, _READ_ONLY
        call_libc("syscall", _SYS_MOUNT_SETATTR, *arguments, ctypes.c_size_t(len(_READ_ONLY)))


def _copy_folders(place: str, lower: str, upper: str) -> None:
    """Give the upper layer the folders from `lower` down to `place`, with the user's rights."""
    copy = os.path.normpath(os.path.join(upper, os.path.relpath(place, lower)))
    if not os.path.exists(copy):
        if place != lower:
            _copy_folders(os.path.dirname(place), lower, upper)
        os.mkdir(copy)
        real = os.stat(place)
        writable = os.access(place, os.W_OK)
        os.chmod(copy, real.st_mode | 0o700 if writable else real.st_mode & ~0o222)
        with contextlib.suppress(OSError):
            os.chown(copy, real.st_uid, real.st_gid)


def _sockets() -> set[str]:
    with contextlib.suppress(OSError), open("/proc/net/unix", "rb") as table:
        names = (os.fsdecode(line.rstrip(b"\n").split(None, 7)[-1]) for line in table)
        paths = (os.path.realpath(name) for name in names if name.startswith("/"))
        return {p for p in paths if os.path.exists(p) and stat.S_ISSOCK(os.stat(p).st_mode)}
    return set()


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    call_libc("mount", *names, ctypes.c_ulong(flags), options.encode() or None)
