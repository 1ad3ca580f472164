"""The package keeps the layout that docs/developing.md gives."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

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


def test_imports_point_down_the_documented_table():
    table = (
        (REPO / "docs/developing.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    )
    rows = [re.findall(r"`(\w+)", row.split("|")[1]) for row in re.findall(r"^\| `.*", table, re.M)]
    depth = {part: number for number, parts in enumerate(rows) for part in parts}
    upward = set()
    for name, imported in IMPORTS.items():
        if name in ("mmscformer", "mmscformer.__main__"):
            continue
        part = name.split(".")[1]
        others = {each.split(".")[1] for each in imported} - {part}
        # Parts of one row do not import each other either, but for the last row's.
        reach = min(depth[part] + 1, len(rows) - 1)
        upward |= {(name, other) for other in others if depth[other] < reach}
    assert upward == set()


def test_few_modules_lie_loose():
    loose = {path.stem for path in PACKAGE.glob("*.py")} - {"__init__", "__main__", "version"}
    assert len(loose) <= 5


def test_the_engine_uses_mmengines_private_names_in_one_file():
    import mmengine

    from mmscformer.engine import mmengine_private

    theirs = set()
    for folder in ("runner", "hooks", "optim", "logging", "config"):
        for path in (Path(mmengine.__file__).parent / folder).rglob("*.py"):
            theirs |= set(re.findall(r"(?:self\.|def )(_[a-z]\w+)", path.read_text()))
    users = {
        path
        for path in [*PACKAGE.glob("engine/*.py"), *PACKAGE.glob("config/*.py")]
        if theirs & set(re.findall(r"(?:\w\.|    def )(_[a-z]\w+)", path.read_text()))
    }
    assert users == {Path(mmengine_private.__file__)}
