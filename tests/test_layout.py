"""The package's modules import each other without cycles."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from .helpers import REPO

PACKAGE = REPO / "mmscformer"


def module_name(path):
    return ".".join(path.relative_to(REPO).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(name):
    """Return the package's modules that a module imports, including inside functions."""
    path = MODULES[name]
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                found.add(submodule if submodule in MODULES else source)
    return found


IMPORTS = {name: imports_of(name) for name in MODULES}


def test_there_are_no_import_cycles():
    assert set().union(*IMPORTS.values()) <= set(MODULES)
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


@pytest.mark.parametrize("script", sorted(REPO.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_the_benchmarks_import_names_that_exist(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mmscformer"):
            exec(ast.unparse(node), {})


IMPORT_EACH_FIRST = """
import importlib, multiprocessing, sys
import mmscformer, torch

def loaded_by_mmengine(_):
    import mmengine
    return [name for name in sys.modules if name.startswith("mmscformer.")]

def is_registered_after(name):
    importlib.import_module(name)
    from mmengine.registry import MODELS
    return "SCFormer" in MODELS

with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    names = pool.apply(loaded_by_mmengine, [None])
    names = [name for name in names if name not in sys.modules]
    assert "mmscformer.backbones.registered" in names
    assert all(pool.map(is_registered_after, names, chunksize=1))
"""


def test_a_module_that_importing_mmengine_loads_can_also_be_imported_before_it():
    subprocess.run([sys.executable, "-c", IMPORT_EACH_FIRST], check=True)
