"""No name of a class or a module means two things."""

import ast
from collections import Counter

from tests.support.projects import ROOT

FILES = sorted((ROOT / "include" / "shardmill").rglob("*.py"))


def repeated(names):
    counts = Counter(names)
    assert len(counts) > 100
    return sorted(name for name, count in counts.items() if count > 1)


def test_each_class_and_type_has_a_name_of_its_own():
    names = []
    for node in (node for file in FILES for node in ast.parse(file.read_text()).body):
        if isinstance(node, ast.ClassDef):
            names.append(node.name.lstrip("_"))
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            name = node.targets[0].id.lstrip("_")
            if name[0].isupper() and not name.isupper():
                names.append(name)
    assert repeated(names) == []


def test_each_module_has_a_name_of_its_own():
    names = (file.parent.name if file.stem == "__init__" else file.stem for file in FILES)
    assert repeated(names) == ["hub"]  # the one Hub has a storage, and a back end on top of that
