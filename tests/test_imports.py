"""Each package imports only those before it, and no modules import each other in a circle."""

import ast
from pathlib import Path

import networkx as nx

import tracefit

ORDER = """errors progress compat ir mesh state executors capture,materialize transforms planner runtime
integrations,report __main__"""
ROOT = Path(tracefit.__file__).parent


def import_graph():
    """Imports inside functions count too."""
    paths = {".".join(x.relative_to(ROOT.parent).with_suffix("").parts): x for x in ROOT.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = nx.DiGraph()
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0
                whole = (f"{node.module}.{each.name}" for each in node.names)
                targets = [each if each in paths else node.module for each in whole]
            else:
                targets = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            graph.add_edges_from((name, each) for each in targets if each in paths)
    return graph


def test_packages_import_one_way():
    rank = {name: at for at, names in enumerate(ORDER.split()) for name in names.split(",")}
    edges = [(one, other) for one, other in import_graph().edges if one != "tracefit"]
    assert len(edges) > 100
    for one, other in edges:
        importer, imported = one.split(".")[1], other.partition(".")[2].split(".")[0]
        assert importer == imported or rank[imported] < rank[importer], f"{one} imports {other}"


def test_no_modules_import_each_other():
    assert [*nx.simple_cycles(import_graph())] == []
