"""Imports point one way."""

import ast
import graphlib

from tests.support.shell import ROOT

LAYERS = [
    "base", "options", "stores", "values", "filters", "envs", "policies", "datasets",
    "writing", "recording", "formats", "commands", "cli",
]  # fmt: skip
HOMES = {"click": {"cli"}, "tqdm": {"cli"}}


def imports():
    """For each module inside a layer, all that it imports, late imports included."""
    found = {}
    for file in (ROOT / "rlrec").glob("*/**/*.py"):
        names = found[".".join(file.relative_to(ROOT).with_suffix("").parts)] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                names.update([node.module, *(f"{node.module}.{each.name}" for each in node.names)])
    return found


def test_a_module_imports_only_from_its_own_layer_and_those_below():
    for module, names in imports().items():
        layer = module.split(".")[1]
        for name in names:
            package, inner, *_ = [*name.split("."), "cli"]  # `import rlrec` is for commands only
            assert layer in HOMES.get(package, LAYERS), f"{module} imports {name}"
            if package == "rlrec":
                assert LAYERS.index(inner) <= LAYERS.index(layer), f"{module} imports {name}"
            assert (layer, package) != ("stores", "gymnasium")


def test_no_imports_go_in_a_circle():
    assert "rlrec.base.errors" in graphlib.TopologicalSorter(imports()).static_order()
