"""Each package imports only those before it, and no modules import each other in a circle."""

import ast
import re
from pathlib import Path

import networkx as nx

import tracefit

ORDER = """errors trees,patching,signals,progress compat libraries ir mesh state executors capture,materialize
transforms planner runtime trainers,report __main__"""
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
    """`integrations` has two layers: what the passes know of a library, and what stands on the runtime."""
    rank, graph = {name: at for at, names in enumerate(ORDER.split()) for name in names.split(",")}, import_graph()

    def layer(module):
        if (package := module.split(".")[1]) != "integrations":
            return package
        return "trainers" if any(".runtime." in each for each in nx.descendants(graph, module)) else "libraries"

    layers = {each: layer(each) for each in graph if each != "tracefit"}
    edges = [(one, other) for one, other in graph.edges if one != "tracefit"]
    assert len(edges) > 100
    for one, other in edges:
        assert layers[one] == layers[other] or rank[layers[other]] < rank[layers[one]], f"{one} imports {other}"


def test_torchs_private_modules_are_used_in_few_places():
    private = re.compile(r"^[^#\"\n]*\btorch\.(utils\.)?_[a-zA-Z]", re.MULTILINE)
    users = {
        each.relative_to(ROOT).parent.as_posix() for each in ROOT.rglob("*.py") if private.search(each.read_text())
    }
    assert users <= {"compat", "compat/interpreter", "integrations/flex", "integrations/inductor"}


def test_no_modules_import_each_other():
    assert [*nx.simple_cycles(import_graph())] == []
