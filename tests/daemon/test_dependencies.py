"""What pyproject.toml claims. `tests/lowest` runs these at the lowest versions that it allows."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.support.daemon import shardfeed
from tests.support.repository import REPOSITORY


def imported_packages():
    for folder in ("clients", "daemon", "protocol"):
        for path in (REPOSITORY / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield node.module.partition(".")[0]


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


@pytest.mark.slow
def test_every_imported_package_is_declared_with_a_lower_bound():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [one for extra in project["optional-dependencies"].values() for one in extra]
    bounded = {name_of(one) for one in project["dependencies"] + extras if ">=" in one}
    providers = packages_distributions()
    packages = set(imported_packages()) - sys.stdlib_module_names - {"shardfeed"}
    assert "zmq" in packages
    undeclared = [
        package
        for package in packages
        if bounded.isdisjoint(map(name_of, providers.get(package, [package])))
    ]
    assert undeclared == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [(["serve", "--help"], 0, "ROOT"), (["serve"], 2, "Missing argument")],
    ids=["help", "a missing argument"],
)
def test_typer_works_with_the_click_that_it_brings(arguments, status, said):
    result = shardfeed(*arguments)
    assert result.returncode == status
    assert said in result.stdout + result.stderr
