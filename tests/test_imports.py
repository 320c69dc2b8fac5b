"""The package's files can be read in one order. import-linter holds the folders to theirs."""

from graphlib import TopologicalSorter

import grimp


def test_no_file_imports_itself_through_others():
    # It also finds imports in functions, and those for type checking.
    graph = grimp.build_graph("distopt", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("distopt.zero.bucket") < order.index("distopt.zero.optimizer")
