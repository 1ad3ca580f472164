"""The package's modules import each other without cycles."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from .helpers import REPO

PACKAGE = REPO / "mmscformer"


def module_name(path):
    return ".".join(path.relative_to(REPO).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(name):
    """Our own modules that it imports, inside functions too."""
    path = MODULES[name]
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)
            for each in node.names:
                found.add(inner if (inner := f"{source}.{each.name}") in MODULES else source)
    return found


IMPORTS = {name: imports_of(name) for name in MODULES}


def test_no_import_goes_in_a_circle():
    assert set().union(*IMPORTS.values()) <= set(MODULES)
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(MODULES)
