"""Changing some values of a YAML mapping, while every other character of its text stays as it is.

Loading and dumping would not do: that drops comments, and turns the language `no` into `false` and 1.10 into 1.1.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise, zip_longest
from typing import Any

import yaml

_REST_OF_LINE = re.compile(r"[^\r\n]*")
_COMMENT = re.compile(r"#[^\r\n]*")
_ABSENT = object()


class EntangledError(ValueError):
    """A value cannot be changed without changing, or spelling anew, another one."""


def edit_yaml(text: str, values: dict[Any, Any], newline: str) -> str:
    """Return `text`, changed as little as possible so that it loads as `values`. Every comment stays."""
    old = yaml.safe_load(text) or {}
    if old == values:
        return text
    edited = _Editor(text, newline).edit(old, values)
    try:
        is_right = (yaml.safe_load(edited) or {}) == values
    except yaml.YAMLError:
        is_right = False
    if not is_right:
        raise EntangledError("another key depends on them, as through an anchor")
    return edited


@dataclass
class _Node:
    """Where a value is in the text."""

    event: Any  # the parser's first for it
    start: int
    end: int
    items: list["_YamlItem"] = field(default_factory=list)

    @property
    def is_flow(self) -> bool:
        return bool(getattr(self.event, "flow_style", False))


@dataclass
class _YamlItem:
    """A mapping's key and value, or a list's element. In block style it runs from the key or dash to a line's end."""

    start: int
    end: int
    key: str | None
    value: _Node


@dataclass
class _TextEdit:
    """What becomes of an item. Without an `item` it is an addition, and without `new` a removal."""

    item: _YamlItem | None
    key: str | None
    old: Any
    new: Any

    @property
    def is_none(self) -> bool:
        return self.old is self.new or bool(self.old == self.new)


class _Editor:
    def __init__(self, text: str, newline: str) -> None:
        self._text = text
        self._newline = newline
        tokens = list(yaml.scan(text))
        self._dashes = [token.start_mark.index for token in tokens if isinstance(token, yaml.BlockEntryToken)]
        self._comments = [
            comment
            for before, after in pairwise(tokens)
            for comment in _COMMENT.finditer(text, before.end_mark.index, after.start_mark.index)
        ]

    def edit(self, old: dict[Any, Any], new: dict[Any, Any]) -> str:
        events = (
            event for event in yaml.parse(self._text) if isinstance(event, yaml.NodeEvent | yaml.CollectionEndEvent)
        )
        first = next(events, None)
        if first is None:
            return self._text + self._dump(new, column=0) + self._newline
        root = self._read_node(first, events)
        if root.items:
            _check_top_level(root, old, new)
        if root.items and new:
            edited = self._edit_collection(root, _mapping_changes(root, old, new))
        else:
            edited = self._newline.join([*self._comments_in(root.start, root.end), self._dump(new, column=0)])
        return self._text[: root.start] + edited + self._text[root.end :]

    def _read_node(self, event: Any, events: Iterator[Any]) -> _Node:
        node = _Node(event, event.start_mark.index, event.end_mark.index)
        if not isinstance(event, yaml.CollectionStartEvent):
            if self._text.endswith("\n", 0, node.end):  # as that of a `|` or `>` scalar does
                node.end -= 2 if self._text.endswith("\r\n", 0, node.end) else 1
            return node
        while not isinstance(following := next(events), yaml.CollectionEndEvent):
            value = self._read_node(following, events)
            start, key = value.start, None
            if isinstance(event, yaml.MappingStartEvent):
                key, value = getattr(following, "value", None), self._read_node(next(events), events)
            elif not node.is_flow:
                start = self._dashes[bisect_left(self._dashes, start) - 1]
            node.items.append(_YamlItem(start, value.end if node.is_flow else self._line_end(value.end), key, value))
        if node.is_flow:
            assert following.end_mark  # only an event made by hand has none
            node.end = following.end_mark.index
        else:
            node.start, node.end = node.items[0].start, node.items[-1].end
        return node

    def _edit_collection(self, node: _Node, changes: list[_TextEdit]) -> str:
        column = self._column(node.start)
        # What lies before an item: a comma or a line break, with any comments.
        gaps = {after.start: self._text[before.end : after.start] for before, after in pairwise(node.items)}
        if node.is_flow:
            return self._edit_flow(node, changes, gaps, column)
        line_break = self._line_break(column)
        text = ""
        for change in changes:
            gap = gaps.get(change.item.start, line_break) if change.item else line_break
            edited, comments = self._edit_item(change, column, is_flow=False)
            lines = [*comments, edited] if edited else comments
            text += gap + line_break.join(lines) if lines else gap.rpartition("\n")[0].removesuffix("\r")
        return text.removeprefix(line_break)

    def _edit_flow(self, node: _Node, changes: list[_TextEdit], gaps: dict[int, str], column: int) -> str:
        text, displaced = "", []
        for change in changes:
            gap = gaps.get(change.item.start, ", ") if change.item else ", "
            edited, comments = self._edit_item(change, column, is_flow=True)
            if text and edited:
                text += gap
            else:
                displaced += _COMMENT.findall(gap)
            text += edited
            displaced += comments
        text += "".join(f" {comment}{self._line_break(column + 1)}" for comment in displaced)
        return self._text[node.start : node.items[0].start] + text + self._text[node.items[-1].end : node.end]

    def _edit_item(self, change: _TextEdit, column: int, is_flow: bool) -> tuple[str, list[str]]:
        """Return an item's new text, and the comments that no longer have a place in it."""
        item = change.item
        if item and change.is_none:
            return self._text[item.start : item.end], []
        if item and (value := self._edit_value(item.value, change.old, change.new)) is not None:
            return self._text[item.start : item.value.start] + value + self._text[item.value.end : item.end], []
        comments = self._comments_in(item.start, item.end) if item else []
        if change.new is _ABSENT:
            return "", comments
        alone = [change.new] if change.key is None else {change.key: change.new}
        return (self._dump(alone, column, is_flow)[1:-1] if is_flow else self._dump(alone, column)), comments

    def _edit_value(self, node: _Node, old: Any, new: Any) -> str | None:
        """Return a value's new text, or None if its whole item must be written anew."""
        if node.items and new and isinstance(old, list) and isinstance(new, list):
            return self._edit_collection(node, _list_changes(node, old, new))
        if node.items and new and isinstance(old, dict) and isinstance(new, dict):
            can_edit = not _hidden_keys(node, old, new)
            return self._edit_collection(node, _mapping_changes(node, old, new)) if can_edit else None
        if not isinstance(node.event, yaml.ScalarEvent) or not node.event.value:
            return None
        if isinstance(new, str):
            return self._dump([new], column=0, is_flow=True)[1:-1]
        if isinstance(new, list) and new[:1] == [old]:  # one value becomes the first of several
            spelling = self._text[node.start : node.end]
            if not node.event.style and re.search(r"[][{},?]", spelling):  # these would end it in a flow list
                return None
            return f"[{spelling}, {self._dump(new[1:], column=0, is_flow=True)[1:]}"
        return None

    def _dump(self, value: Any, column: int, is_flow: bool = False) -> str:
        text = yaml.dump(
            value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=is_flow, width=2**31
        )
        return text.removesuffix("\n").replace("\n", self._line_break(column))

    def _comments_in(self, start: int, end: int) -> list[str]:
        return [comment[0] for comment in self._comments if start <= comment.start() < end]

    def _line_break(self, column: int) -> str:
        return self._newline + " " * column

    def _column(self, position: int) -> int:
        return position - self._text.rfind("\n", 0, position) - 1

    def _line_end(self, position: int) -> int:
        rest = _REST_OF_LINE.match(self._text, position)
        return rest.end() if rest else position


class _Dumper(yaml.SafeDumper):
    """Writes each text on one line, and no anchors, whose names the document may be using already."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _check_top_level(root: _Node, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    """Refuse a change that would have to spell anew a value that is to stay."""
    if hidden := _hidden_keys(root, old, new):
        raise EntangledError(f"`{hidden[0]}` is there twice, or comes from a merge key")
    for change in _mapping_changes(root, old, new):
        if change.item is None or change.is_none:
            continue
        if isinstance(change.item.value.event, yaml.AliasEvent):
            raise EntangledError(f"`{change.key}` is an alias")
        if isinstance(change.old, dict) and isinstance(change.new, list) and change.old in change.new:
            raise EntangledError(f"`{change.key}` is one mapping, where a list of them is needed")


def _hidden_keys(node: _Node, old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    """Return the keys that are to change, but that the text does not have exactly once."""
    counts = Counter(item.key for item in node.items)
    return [
        key for key in old if counts[key] != 1 and not _TextEdit(None, key, old[key], new.get(key, _ABSENT)).is_none
    ]


def _mapping_changes(node: _Node, old: dict[Any, Any], new: dict[Any, Any]) -> list[_TextEdit]:
    present = [_TextEdit(item, item.key, old.get(item.key, _ABSENT), new.get(item.key, _ABSENT)) for item in node.items]
    return present + [_TextEdit(None, key, _ABSENT, value) for key, value in new.items() if key not in old]


def _list_changes(node: _Node, old: list[Any], new: list[Any]) -> list[_TextEdit]:
    matcher = SequenceMatcher(a=list(map(repr, old)), b=list(map(repr, new)), autojunk=False)
    changes = []
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        for was, becomes in zip_longest(range(old_start, old_end), range(new_start, new_end)):
            item, before = (None, _ABSENT) if was is None else (node.items[was], old[was])
            changes.append(_TextEdit(item, None, before, _ABSENT if becomes is None else new[becomes]))
    return changes
