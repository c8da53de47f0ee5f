"""Imports point one way."""

import ast
import graphlib
import itertools
import pkgutil
import re
import sys
import tomllib

import pytest

from tests.support.shell import ROOT

LAYERS = [
    "base", "options", "web", "stores", "values", "filters", "envs", "policies", "datasets",
    "writing", "recording", "formats", "commands", "cli",
]  # fmt: skip
DISTRIBUTIONS = {
    "yaml": "pyyaml",
    "pygame": "pygame_ce",
    "PIL": "pillow",
    "mujoco_playground": "playground",
    "isaaclab_tasks": "isaaclab",
    "cv2": "opencv_python_headless",
}
HOMES = {"click": {"cli"}, "tqdm": {"base"}}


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


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *itertools.chain(*project["optional-dependencies"].values())]
    declared = {
        name.lower().replace("-", "_") for need in needs for name in re.findall(r"[\w-]+", need)
    }
    sources = "".join(file.read_text() for file in (ROOT / "rlrec").rglob("*.py"))
    modules = {*itertools.chain(*imports().values()), *re.findall(r'require\("([\w.]+)"', sources)}
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"rlrec"}
    assert {DISTRIBUTIONS.get(name, name) for name in packages} - declared == set()


@pytest.mark.parametrize(
    "entry_point",
    [
        "action_repeat:ActionRepeat", "action_repeat:OuterTimeLimit", "atari:FireAtReset",
        "atari:RewardSign", "pixels:AddPixels", "simulator:SimState", "filtered:FilteredEnv",
        "rebuild:DefaultResetOptions", "seeding:BuiltAtReset", "seeding:SeedsGlobals",
    ],
)  # fmt: skip
def test_the_wrappers_that_minari_exports_name_stay_where_they_are(entry_point):
    wrapper = pkgutil.resolve_name(f"rlrec.envs.{entry_point}")
    assert f"{wrapper.__module__}:{wrapper.__name__}" == f"rlrec.envs.{entry_point}"
