import ast
from collections import defaultdict
from pathlib import Path

import rowmill


def type_names(module):
    """Classes and aliases, private or not."""
    for node in ast.parse(module.read_text("utf-8")).body:
        match node:
            case (
                ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)], value=ast.Subscript() | ast.BinOp())
            ) if not name.isupper():
                yield name.lstrip("_")


def test_one_name_means_one_type():
    root, places = Path(rowmill.__file__).parent, defaultdict(set)
    for module in root.rglob("*.py"):
        for name in type_names(module):
            places[name].add(module.relative_to(root).as_posix())
    assert places["Executor"] == {"executors/executor.py"}
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
