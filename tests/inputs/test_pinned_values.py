"""A pushed partition is named after its values. If a file were read otherwise, its rows would be published twice."""

import json
from pathlib import Path

import pytest

import shardmill
from shardmill.arrow.digests import Digest

PINNED = json.loads(Path(__file__).with_name("pinned_values.json").read_text())
TABLE = "id,name,price\n1,Ada,1.5\n2,,NA\n3,NA,-2e3\n"
OBJECTS = ['{"id": 1, "tags": ["a", null], "at": "2026-01-05"}', '{"o": {"x": 1}, "id": 2}', '{"o": {"x": 0.5}}']

# The name of each file, with its content and the arguments that it is pushed with.
FILES = {
    "plain.csv": (TABLE, {}),
    "windows.csv": ("\ufeff" + TABLE.replace("\n", "\r\n"), {}),
    "doubled_ends.csv": (TABLE.replace("\n", "\r\r\n"), {}),
    "mixed_ends.csv": ("a,b\r\n1,x\n2,y\r3,z", {}),
    "spaces_on_a_line.csv": ("a,b\n1,x\n  \n2, \n", {}),
    "titled.csv": ("Prices\n\n" + TABLE, {}),
    "title_above_numbers.csv": ("Prices\n" + TABLE, {}),
    "ragged_padding.csv": ('a,b,,\n1," ",\n2,y\n3,z, ,""\n,,\n', {}),
    "typed.csv": ('a, b\n1,  "x, y"\n2,   z \n3, " w"\n', {}),
    "quotes.csv": ('a,b\n1,"x ""y"""\n2,5" nail\n3, "z"\n4,"two\r\nlines"\n5,""\n', {}),
    "one_column.csv": ('text\n"a\nb"\n""\nc\n\n', {}),
    "inner_marks.csv": ("a,b\n\ufeffx,1\ny,\ufeff\n" + "z,2\n" * 10 + "w\0,3\n", {"columns": {"b": "string"}}),
    "index.csv": (",a\n0,x\n1,y\n", {}),
    "codes.csv": ("zip,phone,big,ok\n02116,+1555,9223372036854775808,TRUE\n10001,+1,1,false\n", {}),
    "floats.csv": ("a,b,c\n0.1,9007199254740992.0,inf\n1e23,1234567890123456.0,-0\n", {}),
    "semicolons.csv": ("sep=;\na;b\nx;1,5\ny;2\n", {}),
    "grouped.csv": ("a;b\nx;1.234,5\ny;2 000\n", {"read_options": {"decimal": ","}}),
    "section.csv": ('a§b\n"x§y"§1\nz§2\n', {"read_options": {"delimiter": "§"}}),
    "space.csv": ('a b\n"x y" 1\nz 2\n', {"read_options": {"delimiter": " "}}),
    "unquoted.tsv": ('a\tb\n"x\t1\ny"\t2\n', {"read_options": {"quoted": False}}),
    "named.csv": ("junk\n1,x\n2,?\n", {"read_options": {"names": ["a", "b"], "skip_rows": 1, "null_markers": ["?"]}}),
    "declared.csv": ("a,b\n2026-01-05,1.10\n,2\n", {"columns": {"a": "date32", "b": "decimal(5, 2)"}}),
    "cp1252.csv": ("a,b\né,1\n".encode("cp1252"), {"read_options": {"encoding": "cp1252"}}),
    "utf16.csv": (TABLE.encode("utf-16"), {"read_options": {"encoding": "utf-16"}}),
    "notepad.csv": (("\ufeff" + TABLE).encode("utf-16-le"), {"read_options": {"encoding": "utf-16-le"}}),
    "lines.jsonl": ("\n\n".join(OBJECTS), {}),
    "array.json": ("\ufeff[\r\n" + ",\r\n".join(OBJECTS) + "\r\n]", {}),
    "one_row.json": ('{"id": 1, "tags": ["a"], "o": {"x": 1}}', {}),
    "floats.jsonl": ('{"x": NaN}\n{"x": -Infinity}\n{"x": -0}\n{"x": 1e23}\n{"x": 9007199254740992.0}', {}),
    "empty_objects.jsonl": ('{"e": {}, "n": null, "l": []}\n{"e": null}', {}),
    "as_text.jsonl": ('{"x": 1.10}\n{"x": {"a": [1e999]}}\n{"x": "y"}', {"columns": {"x": "string"}}),
    "decimals.jsonl": ('{"x": 12345678901234567890.12, "y": 0.1}', {"columns": {"x": "decimal(30, 2)"}}),
    "lines.txt": ("\ufeffone\r\n\r\n two \rthree\u2028", {}),
}


def digest_of(name, tmp_path):
    content, arguments = FILES[name]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    shardmill.push(tmp_path / name, tmp_path / "dataset", **arguments)
    digest = Digest()
    digest.update(shardmill.load(tmp_path / "dataset").to_table())
    return digest.name()


@pytest.mark.parametrize("name", FILES)
def test_a_file_has_the_values_that_it_had_in_the_last_release(name, tmp_path):
    assert digest_of(name, tmp_path) == PINNED[name]
