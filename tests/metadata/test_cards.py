"""What a spec says reaches the card, and what a person has written there stays."""

import random
import re

import datasets
import pytest
import yaml

import shardmill
from shardmill.errors import SpecError, StoreError
from shardmill.metadata.card import parse_card
from shardmill.metadata.yaml_edits import edit_yaml
from tests.support.places import load_dataset, parquet_bytes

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
    with pytest.raises(SpecError, match="would refuse the dataset card.*must be one of"):
        project.spec(hub, card={"license": "CC BY"}).run("a", [1])
    assert project.calls() == []


def test_a_key_of_the_repos_own_card_that_the_hub_refuses_stops_a_push_before_any_upload(hub):
    hub.put("README.md", b"---\nlicense: withdrawn\n---\n")
    with pytest.raises(SpecError, match="would refuse the dataset card.*must be one of.*README.md"):
        shardmill.push({"id": [1]}, hub.location)
    assert (hub.repo.lfs, list(hub.repo.branches)) == ({}, ["main"])


@pytest.mark.parametrize("config", ["", "/text"])
def test_the_card_that_the_plan_checks_has_the_keys_that_the_commit_writes(project, hub, monkeypatch, config):
    def without_values(keys):
        (config,), (info,) = keys["configs"], keys["dataset_info"]
        files = {entry["split"]: entry for entry in config["data_files"]}
        config = config | {"description": bool(config["description"]), "data_files": files}
        return keys | {"configs": config, "dataset_info": list(info)}

    def note_cards(request):
        if request.route == "validate_yaml":
            checked.append(parse_card(request.json()["content"].encode(), "")[0])
        return admitted(request)

    checked, admitted = [], hub.server.admitted
    monkeypatch.setattr(hub.server, "admitted", note_cards)
    hub.put("README.md", b"---\nlanguage: [en]\n---\n")
    project.spec(destinations={"to": hub.location + config}, card=CARD, splits={"train": 0.5, "test": 0.5})
    project.run("a", {"id": list(range(20)), "text": ["words"] * 20})
    committed = card_of(hub)[0]
    assert without_values(checked[0]) == without_values(committed)
    project.planned("b")
    assert checked[-1] == committed


def test_datasets_gives_a_folders_rows_as_they_are_now_though_its_cache_is_warm(folder, tmp_path):
    def read(location):
        return list(datasets.load_dataset(location, split="train", cache_dir=tmp_path / "warm")["night"])

    def check(nights):
        repository.pull(copy.location)
        assert read(folder.location) == read(copy.location) == nights

    repository, copy = shardmill.Repository(folder.location), folder.another()
    shardmill.push({"night": ["one"]}, folder.location, "a")
    check(["one"])
    shardmill.push({"night": ["two"]}, folder.location, "b")
    check(["one", "two"])
    shardmill.push({"night": ["owt"]}, folder.location, "b", replace=True)
    check(["one", "owt"])
    repository.drop("a")
    check(["owt"])


def test_a_card_whose_config_names_no_snapshot_is_sound_and_names_the_next(folder):
    shardmill.push({"id": [1]}, folder.location, "a")
    folder.put("README.md", re.sub(rb"  description: Snapshot .*\n", b"", folder.files()["README.md"]))
    assert "description" not in card_of(folder)[0]["configs"][0] and shardmill.Repository(folder.location).verify().ok
    shardmill.push({"id": [2]}, folder.location, "b")
    assert card_of(folder)[0]["configs"][0]["description"] == f"Snapshot {shardmill.load(folder.location).snapshot}"


# Each is a card cut at the places where shardmill may write. All the rest must stay, in its order.
HAND_WRITTEN = {
    "values that YAML 1.1 misreads": ["---\n# by legal\nlanguage:\n- no\nversion: 1.10  # sic\nid: 007\nn: .nan\n"],
    "a byte order mark and CRLF": ["\ufeff---\r\nlanguage: [no]\r\n", "---\r\n# Títle 😀\r\n\r\nWords.\r\n"],
    "anchors": ["---\nbase: &id001 {a: 'x'}\nmore:\n    <<: *id001\n    b: \"y\"\n"],
    "a flow mapping": ["---\n{language: [no],  # why\n version: 1.10", "}\n"],
    "indented keys": ["\n---\n  language: [no]\n  note: |+\n    # no comment\n\n"],
    "only comments": ["---\n# one\n\n# two\n"],
    "empty values": ["---\nlicense:\ntags: []\nnote: >\n  folded\n"],
    "comments around our keys": [
        "---\n# above\n",
        "# beside\n",
        "# within\n",
        "\n# between\nversion: 1.10\n",
        "# below\nlanguage: [no]\n",
    ],
    "other configs": [
        "---\nconfigs:\n  # mine\n  - {config_name: extra, data_files: [{split: train, path: 'x/*.parquet'}]}\n",
        "  # also mine\n  - config_name:   more\n    data_files: [{split: train, path: x/a.parquet}]  # sic\n",
    ],
    "other configs in flow style": ["---\ndataset_info: [", "{config_name: extra, n: 1.10}]  # sic\n"],
}
OUR_PLACES = {
    "comments around our keys": [
        "configs:  ",
        "- config_name: default\n  ",
        "  data_files: old\n",
        "dataset_info: {}\n",
    ],
    "other configs": ["  - config_name: default\n    data_files: old\n"],
}


@pytest.mark.parametrize("kind", HAND_WRITTEN)
def test_what_a_person_wrote_stays_byte_for_byte(folder, kind):
    theirs = HAND_WRITTEN[kind]
    ours = [*OUR_PLACES.get(kind, []), *[""] * len(theirs)]
    card = "".join(part + between for part, between in zip(theirs, ours, strict=False))
    if card.count("---") == 1:
        card, theirs = card + "---\nWords.", [*theirs, "---\nWords."]
    folder.put("README.md", card.encode())
    own_keys = {key: value for key, value in card_of(folder)[0].items() if key not in ("configs", "dataset_info")}

    def check():
        card = folder.files()["README.md"].decode()
        assert re.match(".*".join(map(re.escape, theirs)).removeprefix("\ufeff"), card, re.DOTALL), card
        assert "\r" not in card or card.count("\n") == card.count("\r\n")
        assert own_keys.items() <= card_of(folder)[0].items() and shardmill.Repository(folder.location).verify().ok

    shardmill.push({"id": [1]}, folder.location, "a")
    check()
    shardmill.push({"id": [2], "no": ["yes"]}, folder.location, "b", split="hard", allow_new_columns=True)
    check()
    folder.put("x/a.parquet", parquet_bytes({"id": [0]}))  # of the other configs
    assert load_dataset(folder, split="hard").to_list() == [{"id": 2, "no": "yes"}]


def test_a_persons_keys_stay_at_every_destination_through_a_drop_of_all_rows(place):
    front = b"---\r\n# by legal\r\nlanguage: [no]  # Norwegian\r\nversion: 1.10\r\n"
    place.put("README.md", front + b"---\r\nWords.\r\n")
    shardmill.push({"id": [1]}, place.location, "a")
    assert place.files()["README.md"].startswith(front + b"configs:\r\n")
    shardmill.Repository(place.location).drop("a")
    assert place.files()["README.md"].startswith(front + b"---\r\nWords.\r\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("tags: [no, '1.10']  # mine\n", "tags: [no, '1.10', audio]  # mine\n"),
        ("tags:\n    - no  # mine\n", "tags:\n    - no  # mine\n    - audio\n"),
        ("tags: no  # mine\n", "tags: [no, audio]  # mine\n"),
    ],
)
def test_a_specs_tags_join_a_persons_and_leave_them_as_they_were(project, folder, before, after):
    folder.put("README.md", f"---\npretty_name: ''\n{before}---\n".encode())
    project.spec(folder, card={"tags": ["audio"]}).run("a", [1])
    assert folder.files()["README.md"].decode().startswith(f"---\npretty_name: ''\n{after}configs:")


def test_a_title_above_the_specs_description_stays_above_it(project, folder):
    project.spec(folder, description="First words.").run("a", [1])
    edit_card(folder, ("<!-- shardmill: from", "# Title\n<!-- shardmill: from"))
    project.spec(folder, description="Second words.").run("b", [2])
    prose = card_of(folder)[1]
    assert prose.startswith("# Title\r\n<!-- shardmill: from") and "\r\nSecond words.\r\n" in prose


ENTANGLED = {
    "through an anchor": "dataset_info:\n- features: &f []\n- {config_name: mine, features: *f}\n",
    "`configs` is an alias": "mine: &c [{config_name: mine}]\nconfigs: *c\n",
    "`configs` is there twice": "configs: []\nconfigs: [{config_name: mine}]\n",
    "comes from a merge key": "mine: &m {configs: [{config_name: mine}]}\n<<: *m\n",
    "`dataset_info` is one mapping": "dataset_info:\n  config_name: mine\n  version: 1.10\n",
}


@pytest.mark.parametrize("reason", ENTANGLED)
def test_a_card_that_cannot_be_updated_without_touching_a_persons_keys_stops_the_change(folder, reason):
    replica = folder.another()
    repository = shardmill.Repository(locations := [folder.location, replica.location])
    shardmill.push({"id": [1]}, locations, "a")
    replica.put("README.md", card := f"---\n{ENTANGLED[reason]}---\n".encode())
    for change in (lambda: shardmill.push({"id": [2]}, locations, "b"), lambda: repository.drop("a")):
        with pytest.raises(StoreError, match=f"README.md: .*without changing yours: .*{reason}.*plainly"):
            change()
    assert folder.globbed() == replica.globbed() == [1] and replica.files()["README.md"] == card


def test_datasets_finds_the_keys_though_a_space_followed_the_dashes(folder):
    folder.put("README.md", b"--- \nlanguage: [no]\n--- ")
    shardmill.push({"id": [1]}, folder.location, split="hard")
    assert load_dataset(folder, split="hard")["id"] == [1]


def test_any_values_can_be_edited_into_any_others_and_every_comment_stays():
    def value(depth):
        kind = rng.choice(["text", "list", "mapping"] if depth else ["text"])
        if kind == "text":
            return rng.choice(["a", "no", "x: y", "a, b", "[", "two\nlines", "\u2028", "", None, 1.5])
        return mapping(depth - 1) if kind == "mapping" else [value(depth - 1) for _ in range(rng.randrange(4))]

    def mapping(depth):
        return {key: value(depth) for key in rng.sample("abcd", rng.randrange(4))}

    rng = random.Random(0)
    for _ in range(500):
        old, new, newline = mapping(3), mapping(3), rng.choice(["\n", "\r\n"])
        style = {"default_flow_style": rng.choice([False, None, True]), "indent": rng.choice([2, 4]), "width": 20}
        lines = yaml.safe_dump(old, **style).splitlines()
        for number, line in enumerate(list(lines)):
            commented = [*lines[:number], f"{line}  # note {number}.", *lines[number + 1 :]]
            if rng.random() < 0.5 and not re.search(r"\\$", line) and yaml.safe_load("\n".join(commented)) == old:
                lines = commented
        text = newline.join([*lines, ""])
        edited = edit_yaml(text, new, newline)
        assert yaml.safe_load(edited) == new, text
        assert sorted(re.findall(r"# note \d+\.", edited)) == sorted(re.findall(r"# note \d+\.", text)), text
