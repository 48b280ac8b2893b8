"""The Python blocks of each page run in order, as one program, and the lists of pages and of names are complete."""

import re
from pathlib import Path

import pytest

import tensorops as to

ROOT = Path(__file__).parent.parent
NEEDS_A_GPU = re.compile(r"""\bcupy\b|["']cuda\b|\.cuda\(""")
OPTIONAL_IMPORT = re.compile(r"^(?:import|from) (torch|jax|quimb|pyscf|symmray|tenpy)\b", re.MULTILINE)


def need_of(block):
    """The GPU, an optional package, or nothing."""
    package = OPTIONAL_IMPORT.search(block)
    return "gpu" if NEEDS_A_GPU.search(block) else package and package[1]


def programs():
    """Each page with the blocks that need nothing, and again with those of each need added."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        # Padded, so that a traceback gives the page's own line numbers.
        blocks = [
            "\n" * text.count("\n", 0, match.start(1)) + match[1]
            for match in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        ]
        for need in dict.fromkeys(map(need_of, blocks)):
            chosen = [block for block in blocks if need_of(block) in (None, need)]
            marks = [pytest.mark.gpu] if need == "gpu" else []
            yield pytest.param(page, chosen, id=f"{page.name}-{need}" if need else page.name, marks=marks)


@pytest.mark.parametrize(("page", "blocks"), list(programs()))
def test_the_code_on_a_page(page, blocks, tmp_path, monkeypatch):
    for package in OPTIONAL_IMPORT.findall("".join(blocks)):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in blocks:
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize(
    ("listing", "link"),
    [
        ("README.md", r"^\|.*\]\(docs/([\w-]+\.md)\)"),
        ("docs/index.md", r"^\|.*\]\(([\w-]+\.md)\)"),
    ],
    ids=["readme", "index"],
)
def test_the_tables_of_pages_follow_the_navigation(listing, link):
    navigation = re.findall(r": ([\w-]+\.md)$", (ROOT / ".ci/mkdocs.yml").read_text(encoding="utf-8"), re.MULTILINE)
    navigation.remove("index.md")
    assert re.findall(link, (ROOT / listing).read_text(encoding="utf-8"), re.MULTILINE) == navigation


def test_every_public_name_is_in_the_reference_once():
    pages = "\n".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    names = re.findall(r"^::: tensorops\.(\w+)$", pages, re.MULTILINE)
    assert sorted(names) == sorted(set(to.__all__) - {"__version__"})
