"""docs/5-development/architecture.md leads a newcomer through the files, so what it names must exist."""

import re

from tests.support.repository import REPOSITORY

PAGE = (REPOSITORY / "docs/5-development/architecture.md").read_text()


def test_each_path_exists():
    paths = re.findall(r"`((?:protocol|clients|daemon|tests)/[\w/.]+)`", PAGE)
    assert len(paths) > 30
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_each_name_is_defined_in_the_file_that_is_given_for_it():
    pairs = re.findall(r"`(?:\w+\.)?(\w+)`\s+in\s+`([\w/]+/\w+\.py)`", PAGE)
    assert len(pairs) > 10
    for name, path in pairs:
        assert re.search(rf"(class|def) {name}\b|^{name} =", (REPOSITORY / path).read_text(), re.M)
