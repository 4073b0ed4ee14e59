"""Nothing private leaves: no rows to the public, no file from outside the input, and no secret."""

import json
import re
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cryptography.fernet import Fernet

import shardmill
from shardmill.errors import DataError, GeneratorError, NotFoundError, SpecError, StoreError
from shardmill.pipeline.local import complete
from shardmill.pipeline.run import resume
from shardmill.sources.source import Worker
from tests.conftest import HUB
from tests.support.places import Repo
from tests.support.projects import ids, write

PNG = b"\x89PNG\r\n\x1a\n and the rest of a picture"
SECRET_GENERATOR = """
import pathlib, helper
def generate(chunk):
    if chunk.index == 2:
        raise RuntimeError(chunk.params)
    yield {"id": [chunk.index], "image": [str(pathlib.Path(__file__).parent.parent / "pictures" / "a.png")]}
"""


@pytest.fixture
def public(hub):
    hub.put("README.md", b"# Open to all\n")
    hub.repo.private = False
    return hub


def every_byte(place):
    """All that is at a destination, names included. On the Hub, that is every revision of every branch."""
    if isinstance(place, Repo):
        files = [(path, file.data) for commit in place.repo.commits.values() for path, file in commit.items()]
    else:
        files = place.files().items()
    return b"".join(path.encode() + data for path, data in files)


@pytest.mark.parametrize("command", ["push", "sync"])
def test_a_public_repo_gets_its_first_rows_only_when_that_is_asked_for(cli, public, folder, command):
    shardmill.push({"id": [1]}, folder.location)
    words = [command, folder.location, *(["--to"] if command == "push" else []), public.location]
    before = every_byte(public)
    assert "is public, so everyone could read these rows" in (message := cli.error(*words))
    assert "is public, but is said to be private" in cli.error(*words, "--private")
    assert every_byte(public) == before and not public.repo.lfs and "--public" in message

    cli.json(*words, "--public")
    assert ids(public) == [1]


def test_a_dataset_that_its_owner_has_opened_goes_on_unless_it_is_said_to_be_private(project, hub):
    project.spec(hub).run("a", [1])
    assert hub.repo.private
    hub.repo.private = False
    project.run("b", [2])

    project.spec(destinations={"hub": {"url": hub.location, "private": True}})
    with pytest.raises(StoreError, match="`private: false`"):
        project.run("c", [3])
    shardmill.Repository(project.path).drop("a")
    project.spec(destinations={"hub": {"url": hub.location, "private": False}}).run("c")
    assert ids(hub) == [2, 3]


def test_a_private_repo_that_is_opened_during_a_run_gets_no_commit(project, hub):
    run = project.spec(destinations={"hub": {"url": hub.location, "private": True}}).upstream("a", [1]).planned("a")
    hub.repo.private = False
    with pytest.raises(StoreError, match="is public"):
        complete(run)
    assert hub.head() is None


@pytest.mark.parametrize("cell", ["../home/key.png", "{home}/key.png", "pictures/../../home/key.png"])
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_cell_reaches_only_its_inputs_folder_unless_more_is_named(cli, folder, tmp_path, cell, is_declared):
    write(tmp_path / "home/key.png", "private")
    (tmp_path / "download/pictures").mkdir(parents=True)
    cell = cell.format(home=tmp_path / "home")
    features = json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})
    table = pa.table({"image": [{"bytes": None, "path": cell}]}, metadata={"huggingface": features})
    pq.write_table(pa.table({"image": [cell]}) if is_declared else table, tmp_path / "download/rows.parquet")
    words = ["push", tmp_path / "download", "--to", folder.location, *["--column", "image=image"] * is_declared]

    assert re.search("outside the input's folder.*--media-root", cli.error(*words)) and folder.files() == {}
    cli.json(*words, "--media-root", tmp_path / "home")
    assert ids(folder, column="image") == [{"bytes": b"private", "path": "key.png"}]


def test_a_specs_cells_reach_the_whole_input_and_its_media_root(project, folder):
    write(project.folder / "in/a/day/rows.csv", "image\n../near.png\n../../../pictures/far.png\n")
    write(project.folder / "in/a/near.png", "near")
    write(project.folder / "pictures/far.png", "far")
    source = {"files": "in/{partition}/*/*.csv"}
    with pytest.raises(DataError, match=r"row 1: .*far.png, which is outside"):
        project.spec(folder, source=source, columns={"image": "image"}).run("a")
    project.spec(folder, source=source | {"media_root": "pictures"}, columns={"image": "image"}).run("a")
    assert [image["bytes"] for image in ids(folder, column="image")] == [b"near", b"far"]


def test_a_remote_input_reaches_no_local_file(remote, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "key.png", "private")
    remote.put("rows.csv", b"image\nkey.png\n")
    push = partial(shardmill.push, f"{remote.location}/rows.csv", folder.location, columns={"image": "image"})
    with pytest.raises(DataError, match="reaches no file on this machine"):
        push()
    push(media_root=".")
    assert ids(folder, column="image") == [{"bytes": b"private", "path": "key.png"}]


@pytest.mark.parametrize("given", ["download/rows.csv", "download/*.png"])
def test_a_link_out_of_the_folder_is_followed_only_to_what_its_name_says(folder, tmp_path, given):
    write(tmp_path / "download/rows.csv", "image\na.png\n")
    (tmp_path / "download/a.png").symlink_to("../blob")
    push = partial(shardmill.push, tmp_path / given, folder.location, columns={"image": "image"})
    for content in (b"-----BEGIN KEY-----", b"%PDF-1.7"):
        (tmp_path / "blob").write_bytes(content)
        with pytest.raises(DataError, match=r"a link to .*blob, which is not what the link's name says"):
            push()

    (tmp_path / "blob").write_bytes(PNG)
    push()
    assert ids(folder, column="image") == [{"bytes": PNG, "path": "a.png"}]


def test_media_keep_no_local_folder(folder):
    def push(*images):
        features = json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})
        shardmill.push(pa.table({"image": list(images)}, metadata={"huggingface": features}), folder.location)

    for path in ("file:///patients/1.png", "zip://1.png::/patients/all.zip"):
        with pytest.raises(DataError, match="which is not a file"):
            push({"bytes": None, "path": path})
    push({"bytes": PNG, "path": "/patients/1.png"}, {"bytes": None, "path": "https://example.invalid/2.png"})
    assert [image["path"] for image in ids(folder, column="image")] == ["1.png", "https://example.invalid/2.png"]


@pytest.mark.parametrize("in_airflow", [False, True])
def test_a_run_that_fails_midway_leaves_no_secret_and_no_local_path(
    project, folder, gcs, hub, tmp_path, monkeypatch, in_airflow
):
    monkeypatch.setenv("TOKEN", "expanded-secret")
    write(tmp_path / "pictures/a.png", "a picture")
    write(project.folder / "helper.py", "")
    for number in range(3):
        write(tmp_path / f"expanded-secret/{number}.txt", "")
    params = {"token": "${TOKEN}", "literal": "written-secret", "typed": ""}
    source = {"python": "rows.py:generate", "params": params, "items": f"{tmp_path}/${{TOKEN}}/*.txt"}
    project.spec(hub, gcs, folder, code=SECRET_GENERATOR, source=source, columns={"image": "image"})

    with pytest.raises(GeneratorError, match="expanded-secret.*typed-secret"):
        if in_airflow:
            ticket = project.planned("a", "a DAG's run", params={"typed": "typed-secret"}).ticket
            complete(resume(ticket, Worker(project.folder)))
        else:
            project.run("a", params={"typed": "typed-secret"})

    for place in (hub, gcs, folder):
        stored = every_byte(place)
        assert b".receipts." in stored and b".plan." in stored
        assert not re.findall(rb"-secret|%s" % tmp_path.name.encode(), stored)
    if in_airflow:
        assert ticket.key.encode() not in every_byte(hub)
        with pytest.raises(NotFoundError, match="no longer holds this run's plan"):
            resume(ticket.model_copy(update={"key": Fernet.generate_key().decode()}), Worker(project.folder))


@pytest.mark.parametrize(
    "words", ["run --partition b", "tag v1", "drop --partition a", "gc", "verify --repair", "restore --snapshot first"]
)
def test_a_write_through_a_connection_is_never_made_as_somebody_else(cli, project, hub, words):
    project.spec(hub).run("a", [1])
    shardmill.Repository(hub.location).tag("first")
    project.spec(destinations={"hub": {"url": hub.location, "connection": "writer"}}).upstream("b", [2])
    verb, *options = words.split()
    before = every_byte(hub)

    message = cli.error(verb, project.path, *options)
    assert "AIRFLOW_CONN_WRITER" in message and "--own-credentials" in message and every_byte(hub) == before
    assert cli.json("status", project.path)["ok"] and cli("verify", project.path).err == ""
    cli.json(verb, project.path, *options, "--own-credentials")


@pytest.mark.parametrize(
    "connection",
    [
        json.dumps({"conn_type": "huggingface", "password": HUB.WRITE_TOKEN}),
        f"huggingface://:{HUB.WRITE_TOKEN}@",
        "huggingface://" + HUB.url.replace("//", f"//:{HUB.WRITE_TOKEN}@"),
    ],
    ids=["json", "uri", "uri with a host"],
)
def test_a_connection_in_the_environment_is_used_for_writing(project, hub, monkeypatch, connection):
    monkeypatch.setenv("HF_TOKEN", HUB.READ_TOKEN)
    monkeypatch.setenv("AIRFLOW_CONN_WRITER", connection)
    project.spec(destinations={"hub": {"url": hub.location, "connection": "writer"}}).run("a", [1])
    assert ids(hub) == [1]


@pytest.mark.parametrize(
    ("connection", "message"),
    [
        ("google-cloud-platform://?impersonation_chain=other", "sets impersonation_chain"),
        ('{"conn_type": "google_cloud_platform", "extra": "{\\"key_path\\": \\"/no/key\\"}"}', "the key file /no/key"),
        ("huggingface://", "has no token"),
        ("shardmill-gcs://project:not-json@", "has a key that is not a JSON object"),
        ("shardmill-gcs://project:key@%2Fkey.json", "has both a key and a key file"),
        ("mysql://key:secret@", "is mysql; expected huggingface"),
        ("a-bare-token", "is neither a connection's URI nor its JSON"),
    ],
)
def test_a_connection_that_cannot_be_followed_is_refused(project, gcs, monkeypatch, connection, message):
    monkeypatch.setenv("AIRFLOW_CONN_WRITER", connection)
    with pytest.raises(SpecError, match=message):
        project.spec(destinations={"gcs": {"url": gcs.location, "connection": "writer"}}).run("a", [1])
    assert gcs.files() == {}
