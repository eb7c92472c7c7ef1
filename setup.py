"""Compiles the allocator with mypyc. Without a C compiler the same Python runs, more slowly."""

from pathlib import Path

from mypyc.build import mypycify
from setuptools import setup

sources = sorted(map(str, Path("src/gputwin/_runtime/allocator").glob("[!_]*.py")))
flags = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports"]
extensions = mypycify([*flags, *sources], group_name="gputwin._runtime.allocator.compiled")
for extension in extensions:
    extension.optional = True

setup(ext_modules=extensions)
