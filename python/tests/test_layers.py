"""Imports between the package's modules point one way, even those that are only for types."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import bitmend

ROOT = Path(bitmend.__file__).parent
LAYERS = {"_core": 0, "_torch": 1, "_onnx": 1, "onnx": 2, "_campaign": 3}
"""A module imports only from its own part and from lower layers."""


def import_graph():
    files = {
        ".".join(("bitmend", *path.relative_to(ROOT).with_suffix("").parts)): path
        for path in ROOT.rglob("*.py")
    }
    return {name: set(imports(name, path)) & files.keys() for name, path in files.items()}


def imports(name, path):
    """Each module that an import anywhere in the file may mean."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            yield base
            for alias in node.names:
                yield f"{base}.{alias.name}"
                if base == "bitmend" and alias.name in bitmend.__all__:
                    yield "bitmend.__init__"


def test_no_module_imports_itself_by_way_of_others():
    graph = import_graph()
    assert "bitmend._torch.inventory" in graph["bitmend._torch.adapter"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_part_imports_from_beside_or_above_it():
    for module, used in import_graph().items():
        part = module.split(".")[1]
        for other in {name.split(".")[1] for name in used} - {part} if part in LAYERS else ():
            assert LAYERS[other] < LAYERS[part], f"{module} imports from {other}"
