"""The Python blocks of each page run in order, as one program."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NEEDS_A_GPU = re.compile(r"""\bcupy\b|["']cuda\b|\.cuda\(""")


def programs():
    """Each page without its GPU blocks, and again with them if it has any."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        # Padded, so that a traceback gives the page's own line numbers.
        blocks = [
            "\n" * text.count("\n", 0, match.start(1)) + match[1]
            for match in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        ]
        on_cpu = [block for block in blocks if not NEEDS_A_GPU.search(block)]
        if on_cpu:
            yield pytest.param(page, on_cpu, id=page.name)
        if blocks != on_cpu:
            yield pytest.param(page, blocks, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "blocks"), list(programs()))
def test_the_code_on_a_page(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in blocks:
        exec(compile(block, page, "exec"), names)
