"""A variable may hold a secret, so its value stays off the card."""

import pytest

from shardmill import ShardmillError
from shardmill.metadata.card import parse_card
from shardmill.names import as_paragraphs
from shardmill.spec import load_spec


def test_the_cards_text_stays_as_it_is_written(project, folder, monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up-secret")
    card = {"pretty_name": "By ${TOKEN}", "license": "${TOKEN:-mit}", "tags": ["${TOKEN}"]}
    description = "Set ${TOKEN} and ${NOT_SET}."
    project.spec(folder, description=description, card=card).run("a", [1])
    keys, prose = parse_card(folder.files()["README.md"], folder.location)
    assert {key: keys[key] for key in card} == card and as_paragraphs(description) in prose
    assert [path for path, data in folder.files().items() if b"made-up-secret" in data] == []


@pytest.mark.parametrize(
    ("key", "keys"),
    [
        ("columns.kind.names", {"columns": {"kind": {"dtype": "label", "names": ["a", "${TOKEN}"]}}}),
        ("source.names", {"source": {"files": "*.csv", "names": ["${TOKEN}"]}}),
        ("source.rename", {"source": {"files": "*.csv", "rename": {"a": "x${TOKEN}"}}}),
    ],
)
def test_the_names_of_columns_and_classes_take_no_variable(project, folder, monkeypatch, key, keys):
    monkeypatch.setenv("TOKEN", "made-up-secret")
    with pytest.raises(ShardmillError, match=rf"spec.yaml: {key}: .* found \$\{{TOKEN\}}. Write them out"):
        load_spec(project.spec(folder, **keys).path)
