"""Tags and other revisions on the Hub, where each must be a name that git can have."""

import pytest
from huggingface_hub import HfApi
from huggingface_hub.errors import BadRequestError

import shardmill
from shardmill import Repository
from shardmill.errors import NotFoundError, SpecError
from shardmill.locations import Location
from shardmill.repo.proposal import Proposal, SetTag
from shardmill.repo.transaction import Transaction
from tests.support.authors import GONE, everything_at, rows, stored, without
from tests.support.places import parquet_bytes
from tests.support.projects import opened

MALFORMED = ["v2.", "v2..3", "v2.lock", "v2.lock/a", "v2/", "a//b", "a/.b"]


def ids_at(location, **options):
    return shardmill.load(location, **options).to_table()["id"].to_pylist()


def tag_in_the_head_alone(hub, name):
    """What a `tag` left behind that committed first and was then refused by the Hub."""
    transaction = Transaction({"hub": opened(hub.location)})
    transaction.commit_each(lambda base: Proposal("tag", [SetTag(name, base.head.snapshot)]))


def test_a_name_that_git_cannot_have_is_refused_before_any_destination_is_tagged(folder, hub):
    shardmill.push({"id": [1]}, [folder.location, hub.location])
    heads = folder.head(), hub.head()
    for name in (*MALFORMED, "HEAD", "refs/pr/3"):
        with pytest.raises(SpecError, match=f"git cannot have the tag '{name}'. Nothing was tagged"):
            Repository([folder.location, hub.location]).tag(name)
    assert (folder.head(), hub.head()) == heads


def test_a_folder_takes_names_that_git_cannot_have(folder):
    shardmill.push({"id": [1]}, folder.location)
    for name in ("v1", "v1/clean", "v1."):
        Repository(folder.location).tag(name)
        assert ids_at(folder.location, snapshot=name) == [1]


@pytest.mark.parametrize(("first", "second", "advised"), [("v1", "v1/clean", "v1-clean"), ("v1/clean", "v1", "v1-all")])
def test_a_tag_inside_the_name_of_another_is_refused_and_the_advised_name_works(hub, first, second, advised):
    shardmill.push({"id": [1]}, hub.location)
    repository = Repository(hub.location)
    repository.tag(first)
    with pytest.raises(SpecError, match=f"the tag {second} beside the tag {first}.* such as {advised},"):
        repository.tag(second)
    assert ids_at(repository.tag(advised).revisions[0]) == [1]
    assert set(repository.tags()) == set(hub.repo.tags) == {first, advised}


def test_a_configs_tag_is_judged_by_its_revision_among_all_the_tags_of_the_repo(hub):
    shardmill.push({"id": [1]}, text := f"{hub.location}/text")
    HfApi().create_tag(hub.name, tag="text-v1", repo_type="dataset")
    with pytest.raises(SpecError, match="the tag text-v1/clean beside the tag text-v1"):
        Repository(text).tag("v1/clean")
    assert ids_at(Repository(text).tag("HEAD").revisions[0]) == [1]


@pytest.mark.parametrize(("shown", "half_set"), [("v1", "v1/clean"), ("v1/clean", "v1"), ("v1", "v1.")])
@pytest.mark.slow
def test_a_dataset_with_a_tag_that_has_no_revision_is_still_purged_synced_and_untagged(hub, folder, shown, half_set):
    repository = Repository(hub.location)
    shardmill.push(rows([1, 2]), hub.location, "clean")
    shardmill.push(rows(range(10, 20)), hub.location, "mixed")
    repository.delete("author", GONE)
    repository.tag(shown)
    tag_in_the_head_alone(hub, half_set)
    expected = without([1, 2, *range(10, 20)])

    repository.delete("author", GONE, purge=True)
    assert GONE.encode() not in everything_at(hub)
    assert list(hub.repo.tags) == [shown]
    assert stored(hub, snapshot=half_set) == expected
    repository.sync(folder.location)
    assert stored(folder) == expected
    repository.delete_tag(half_set)
    assert list(repository.tags()) == list(hub.repo.tags) == [shown]


def test_a_tag_is_read_by_its_name_since_its_target_may_be_a_tag_object(hub):
    shardmill.push({"id": [1]}, hub.location)
    HfApi().create_tag(hub.name, tag="paper/v1", tag_message="Annotated", repo_type="dataset")
    (listed,) = HfApi().list_repo_refs(hub.name, repo_type="dataset").tags
    assert listed.target_commit not in hub.repo.commits
    assert ids_at(Repository(hub.location).tag("paper/v1").revisions[0]) == [1]
    Repository(hub.location).delete_tag("paper/v1")
    assert hub.repo.tags == {}


@pytest.mark.parametrize(
    ("rest", "revision", "path"),
    [
        ("@refs/pr/3", "refs/pr/3", ""),
        ("@refs/pr/31/text", "refs/pr/31", "text"),
        ("@refs/convert/parquet/default/*/0000.parquet", "refs/convert/parquet", "default/*/0000.parquet"),
        ("@paper%2Fv1/text", "paper%2Fv1", "text"),
        ("@v1/refs/pr/3", "v1", "refs/pr/3"),
    ],
)
def test_a_location_is_divided_into_its_revision_and_its_path(rest, revision, path):
    location = Location.parse(url := f"hf://datasets/acme/walks{rest}")
    assert (location.revision, location.path, str(location)) == (revision, path, url)


def test_a_pull_request_and_the_viewers_files_are_loaded_and_pushed(hub, folder):
    shardmill.push({"id": [1]}, hub.location, "p")
    hub.repo.other_refs["refs/pr/3"] = hub.repo.branches["main"]
    shardmill.push({"id": [2]}, hub.location, "p", replace=True)
    assert ids_at(f"{hub.location}@refs/pr/3") == [1]

    plain = hub.another()
    plain.put("default/train/0000.parquet", parquet_bytes({"id": [3]}))
    plain.repo.other_refs["refs/convert/parquet"] = plain.repo.branches["main"]
    plain.put("default/train/0000.parquet", None)
    assert ids_at(f"{plain.location}@refs/convert/parquet/default") == [3]
    shardmill.push(f"{plain.location}@refs/convert/parquet/default/train/*.parquet", folder.location)
    assert folder.globbed() == [3]


def test_a_split_whose_name_is_outside_latin_1_is_published_and_read(hub):
    shardmill.push({"id": [1]}, hub.location, "p", split="训练")
    assert ids_at(hub.location, split="训练") == [1]
    with pytest.raises(NotFoundError):
        opened(hub.location).storage.read("数据/none")


def test_the_test_hub_refuses_the_names_that_git_refuses(hub):
    hub.put("README.md", b"")
    HfApi().create_tag(hub.name, tag="v1/clean", repo_type="dataset")
    for name in (*MALFORMED, "a b", "v1", "v1/clean/more"):
        with pytest.raises(BadRequestError):
            HfApi().create_tag(hub.name, tag=name, repo_type="dataset")
