import collections
import graphlib
import re
from pathlib import Path

import grimp

import gputwin


def test_no_module_imports_itself_through_others_even_inside_a_function():
    """The layers in pyproject.toml order packages, and say nothing of the modules inside one."""
    graph = grimp.build_graph("gputwin", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It raises on a circle.
    assert order.index("gputwin._pytorch.activation") < order.index("gputwin.cuda.amp")


def test_no_folder_of_the_bridges_cpp_includes_itself_through_others():
    includes = collections.defaultdict(set)
    for header in Path(gputwin.__file__).parent.glob("_pytorch/native/*/*.h"):
        folders = set(re.findall(r'#include "(\w+)/', header.read_text()))
        includes[header.parent.name] |= folders - {header.parent.name}
    assert next(graphlib.TopologicalSorter(includes).static_order()) == "python"
