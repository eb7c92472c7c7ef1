import graphlib

import grimp


def test_no_module_imports_itself_through_others_even_inside_a_function():
    """The layers in pyproject.toml order packages, and say nothing of the modules inside one."""
    graph = grimp.build_graph("gputwin", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It raises on a circle.
    assert order.index("gputwin._pytorch.activation") < order.index("gputwin.cuda.amp")
