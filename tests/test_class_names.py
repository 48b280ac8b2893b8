"""A class name means one thing in the whole package."""

import ast
from collections import Counter
from pathlib import Path

import tensorops


def test_no_class_name_is_used_twice():
    modules = [ast.parse(path.read_bytes()) for path in Path(tensorops.__file__).parent.rglob("*.py")]
    names = Counter(
        node.name.lstrip("_") for one in modules for node in ast.walk(one) if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
