"""Imports run one way."""

import ast
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "monai_ext"
MAY_IMPORT = {
    "utils": set(),
    "settings": {"utils"},
    "ops": {"utils"},
    "parallel": {"ops", "utils"},
    "execution": {"parallel", "ops", "utils"},
    "networks": {"execution", "parallel", "ops", "utils"},
    "data": {"utils"},
    "diffusion": {"networks", "execution", "utils"},
    "runtime": {"networks", "execution", "parallel", "ops", "utils"},
    "training": {"runtime", "diffusion", "networks", "data", "parallel", "utils"},
    "workflows": {"training", "runtime", "diffusion", "networks", "data", "execution", "parallel", "ops", "utils"},
    "cli": {"workflows", "training", "runtime", "diffusion", "networks", "data", "parallel", "ops", "utils"},
    "__main__": {"cli"},
    "__init__": set(),
}
WITH_SETTINGS = {"data", "diffusion", "runtime", "training", "workflows", "cli"}


def imports(part):
    """The dotted names that a top-level module or package imports anywhere."""
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_part_has_a_rule():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_directions(part):
    own = {name.split(".")[1] for name in imports(part) if name.startswith("monai_ext.")}
    assert own - {part, "__version__"} <= MAY_IMPORT[part] | ({"settings"} if part in WITH_SETTINGS else set())


@pytest.mark.parametrize("part", ["ops", "parallel", "execution"])
def test_the_lowest_layers_need_only_torch(part):
    assert {name.split(".")[0] for name in imports(part)} - sys.stdlib_module_names <= {"torch", "triton", "monai_ext"}
