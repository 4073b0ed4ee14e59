"""A lint rule: the library selects rows only through `selecting.py`, which says why. ruff cannot forbid a method."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

_CHECKED_FOLDERS = ("include/shardmill", "plugins")
_OWNER = "selecting.py"
_UNSAFE = {"take", "filter", "drop_null", "array_take", "array_filter", "sort_by", "dictionary_decode"}


def find_unsafe_calls(source: str) -> Iterator[tuple[int, str]]:
    """Yield the line and the name of each call. A method's class is unknown here, so write numpy's as `np.take`."""
    called = (node.func for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    for method in called:
        if isinstance(method, ast.Attribute) and method.attr in _UNSAFE and ast.unparse(method.value) != "np":
            yield method.lineno, method.attr


def main() -> int:
    files = [file for folder in _CHECKED_FOLDERS for file in sorted(Path(folder).rglob("*.py")) if file.name != _OWNER]
    findings = [
        f"{file}:{line}: Arrow's `{name}` misreads sliced tensors. Use `take_rows`, `filter_rows` or `drop_nulls`."
        for file in files
        for line, name in find_unsafe_calls(file.read_text())
    ]
    print("\n".join(findings) or f"Rows are selected safely in {len(files)} files.")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
