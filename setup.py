"""Compiles the allocator, the checks and the clock with mypyc. Otherwise they run as Python."""

import os
import sysconfig
from pathlib import Path

from mypyc.build import mypycify
from setuptools import Distribution, Extension, setup

sources = sorted(map(str, Path("src/gputwin/_runtime/allocator").glob("[!_]*.py")))
sources += [f"src/gputwin/_checks/{name}.py" for name in ("order", "regions", "history")]
sources += ["src/gputwin/_timing/clock.py"]
# Were mypy to find the installed torch, it would spend minutes on that.
flags = ["--config-file=", "--no-site-packages", "--follow-imports=silent"]
flags += ["--ignore-missing-imports"]
extensions = mypycify([*flags, *sources], group_name="gputwin._runtime.allocator.compiled")
packing = "gputwin._runtime.allocator._packing"
extensions.append(Extension(packing, [f"src/{packing.replace('.', '/')}.c"]))
for extension in extensions:
    extension.optional = True
    extension.extra_compile_args = [*extension.extra_compile_args, "-fno-plt"]

# Python runs a .pth file in site-packages as it starts, even if a job has replaced PYTHONPATH.
site_packages = os.path.relpath(sysconfig.get_path("platlib"), sysconfig.get_path("data"))
startup = [(site_packages, ["src/gputwin/_pytorch/startup/gputwin.pth"])]


class WithEditableData(Distribution):
    """An editable install asks for data files by this name, which setuptools itself lacks."""

    has_data = Distribution.has_data_files


setup(distclass=WithEditableData, ext_modules=extensions, data_files=startup)
