"""The pins, the Makefile's oldest releases and the bounds in pyproject.toml agree."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIRED = {
    canonicalize_name(requirement.name): requirement.specifier
    for requirement in map(Requirement, PROJECT["dependencies"] + EXTRAS["dev"] + EXTRAS["bench"])
    if requirement.name != PROJECT["name"]
}


def versions(pins):
    return {canonicalize_name(name): version for name, version in (pin.split("==") for pin in pins)}


def test_whatever_the_tests_need_has_an_allowed_pin_that_suits_any_build():
    _comment, *lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = versions(lines)
    assert [name for name, allowed in REQUIRED.items() if name not in pinned or pinned[name] not in allowed] == []
    assert [name for name, version in pinned.items() if "+" in version or name.startswith(("nvidia-", "cuda-"))] == []


@pytest.mark.parametrize("name", ["torch", "diffusers", "transformers"])
def test_what_we_reach_into_is_bounded_and_tested_at_its_lower_bound(name):
    oldest = versions(re.search(r"^OLDEST := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split())
    (lower_bound,) = (bound.version for bound in REQUIRED[name] if bound.operator == ">=")
    assert oldest[name] in (lower_bound, f"{lower_bound}.0")
    assert "999" not in REQUIRED[name]
