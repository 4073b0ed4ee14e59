"""What a spec says reaches the card, and what a person has written there stays."""

import pytest

import shardmill
from shardmill.errors import SpecError
from shardmill.metadata.card import parse_card
from tests.places import load_dataset

CARD = {"license": "cc-by-4.0", "tags": ["audio", "speech"], "pretty_name": "Speech features"}


def card_of(place):
    return parse_card(place.files()["README.md"], "")


def edit_card(place, *replacements):
    card = place.files()["README.md"].decode()
    for old, new in replacements:
        assert old in card
        card = card.replace(old, new)
    place.put("README.md", card.replace("\n", "\r\n").encode())


def test_the_card_follows_the_spec_at_every_destination_even_if_the_rows_stay(project, folder, gcs, hub):
    project.spec(gcs, hub, folder, description="Log-mel, made nightly.\n\nIt's 8 kHz.", card=CARD).run("a", [1])
    for keys, prose in map(card_of, (folder, gcs, hub)):
        assert CARD.items() <= keys.items() and "Log-mel, made nightly.\n\nIt's 8 kHz.\n" in prose
    assert load_dataset(hub, split="train")["id"] == [1]
    commits = hub.repo.log.count("main")
    project.run("a")
    assert hub.repo.log.count("main") == commits

    project.spec(gcs, hub, folder, description="Other words.", card={"license": "mit", "tags": "audio"}).run("a")
    shardmill.push({"id": [2]}, [gcs.location, hub.location, folder.location], "b")
    for keys, prose in map(card_of, (folder, gcs, hub)):
        assert (keys["license"], keys["tags"], keys.get("pretty_name")) == ("mit", ["audio"], None)
        assert "Other words." in prose and "Log-mel" not in prose
    assert shardmill.Repository(project.path).verify().ok


def test_a_persons_edits_outlast_changes_to_the_spec(project, place):
    project.spec(place, description="First words.", card=CARD).run("a", [1])
    edits = [("license: cc-by-4.0", "license: other"), ("- speech", "- mine"), ("First words.", "My words.")]
    edit_card(place, *edits)
    changed = {"license": "mit", "tags": ["speech", "new"], "pretty_name": "Renamed"}
    project.spec(place, description="Second words.", card=changed).run("b", [2])
    keys, prose = card_of(place)
    assert (keys["license"], keys["tags"], keys["pretty_name"]) == ("other", ["mine", "new"], "Renamed")
    assert "My words." in prose and "Second" not in prose


def test_a_card_that_was_written_by_hand_first_keeps_its_values(project, folder):
    folder.put("README.md", b"---\nlicense: other\ntags: mine\n---\n# Mine\n")
    project.spec(folder, description="Words.", card=CARD).run("a", [1])
    keys, prose = card_of(folder)
    assert (keys["license"], keys["tags"]) == ("other", ["mine", "audio", "speech"])
    assert "# Mine" in prose and "Words." in prose


def test_a_specs_text_stays_text(project, folder):
    hostile = "<script>x</script> [a](b) <!-- shardmill: end --> -->\n\n# Title\n\n---\nlicense: mit"
    project.spec(folder, description=hostile, card={"pretty_name": hostile}).run("a", [1])
    project.run("b", [2])
    keys, prose = card_of(folder)
    assert keys["pretty_name"] == hostile and "license" not in keys
    shown = prose.partition("-->")[2]
    assert not any(markup in shown for markup in ("<script", "](", "\n# Title", "\n---"))
    assert prose.count("<!-- shardmill: end -->") == 1 and shardmill.Repository(folder.location).verify().ok


def test_a_licence_that_the_hub_does_not_know_is_refused_before_any_work(project, hub):
    with pytest.raises(SpecError, match="would refuse the spec's `card`.*must be one of"):
        project.spec(hub, card={"license": "CC BY"}).run("a", [1])
    assert project.calls() == []
