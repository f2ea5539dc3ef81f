"""The manual's links lead somewhere, and its reference leaves out nothing that a user can name."""

import re

import pytest

from tests.stored import interface
from tests.support.repository import REPOSITORY

PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted(REPOSITORY.glob("docs/**/*.md")),
]
REFERENCE = REPOSITORY / "docs/4-reference"


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_of(page):
    """Return the file and the anchor of each link within the repository."""
    targets = re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def words_in_code(*pages):
    spans = (
        span
        for page in pages
        for span in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)
    )
    return {word for span in spans for word in re.findall(r"[\w-]+", span)}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, *link) for page in PAGES for link in links_of(page)]
    assert len(links) > 200
    assert [
        one for one in links if not one[1].exists() or (one[2] and one[2] not in anchors_of(one[1]))
    ] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links_of(PAGES[0])} == set()


def test_every_page_that_the_code_names_exists():
    files = [
        file
        for part in ("daemon", "clients", "protocol", "systemd")
        for file in (REPOSITORY / part).rglob("*.*")
    ]
    texts = (file.read_text() for file in files if file.suffix != ".pyc")
    named = {page for text in texts for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert [page for page in named if not (REPOSITORY / page).exists()] == []


def test_every_configuration_key_has_a_row_in_its_section():
    parts = re.findall(
        r"## `\[(\w+)\]`(.*?)(?=\n## |\Z)", (REFERENCE / "configuration.md").read_text(), re.DOTALL
    )
    rows = {
        f"{section}.{key}"
        for section, text in parts
        for key in re.findall(r"^\| `(\w+)` \|", text, re.M)
    }
    assert rows == interface.configuration().keys()


def test_every_command_has_a_row_with_its_options():
    lines = (REFERENCE / "commands.md").read_text().splitlines()
    hidden = {"serve --detached"}
    for name in interface.commands().keys() - hidden:
        command, *option = name.removeprefix("shardfeed").split() or [""]
        rows = " ".join(line for line in lines if f"`shardfeed {command}" in line)
        assert rows, name
        assert not option or re.search(rf"`{option[0]}\b", rows), name


def test_every_metric_is_listed():
    source = (REPOSITORY / "daemon/supervisor/metrics.py").read_text()
    listed = {word.removesuffix("_total") for word in words_in_code(REFERENCE / "daemon.md")}
    assert set(re.findall(r'"(shardfeed_\w+)"', source)) == {
        one for one in listed if one.startswith("shardfeed_")
    }


@pytest.mark.parametrize(
    ("module", "needs"),
    [
        ("shardfeed", "numpy"),
        pytest.param("shardfeed.clients.mlx", "mlx.data", marks=pytest.mark.slow),
        pytest.param("shardfeed.clients.torch", "torch", marks=pytest.mark.slow),
        pytest.param("shardfeed.clients.transformers", "accelerate", marks=pytest.mark.slow),
        pytest.param("shardfeed.clients.lightning", "lightning", marks=pytest.mark.slow),
    ],
)
def test_every_public_name_is_in_the_reference(module, needs):
    """The members of a trainer or a data module are the framework's own, and are left to its manual."""
    pytest.importorskip(needs)
    described = interface.names(module)
    own = [
        name
        for name in described
        if "__" not in name and not re.match(r"Stream(Trainer|DataModule)\.", name)
    ]
    wanted = {name.rpartition(".")[2] for name in own}
    for method in ("__init__", "tokens", "calibration", "validation"):
        wanted.update(re.findall(r"(\w+)=", described.get(f"Client.{method}", "")))
    assert wanted - words_in_code(*REFERENCE.glob("*.md")) == set()
