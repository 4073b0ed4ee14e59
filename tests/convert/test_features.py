"""The features of `datasets` go in with a push, and come out of `load_dataset`."""

import datetime
import decimal
import json
import tempfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Features, Image, Json, LargeList, List, Value
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from tests.support.places import Folder, load_dataset

FILE = {"bytes": b"\x00\xffcontent", "path": "a.bin"}
MOMENT = datetime.datetime(2026, 1, 5, 6, 7, 8)
PETS = ClassLabel(names=["cat", "dog"])
VALUES = {
    "null": None,
    "bool": True,
    **{f"{sign}int{bits}": 7 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 1.5 for bits in (16, 32, 64)},
    **dict.fromkeys(["time32[s]", "time32[ms]", "time64[us]", "time64[ns]"], MOMENT.time()),
    **dict.fromkeys(["timestamp[s]", "timestamp[ns]", "timestamp[s, tz=UTC]", "timestamp[us, tz=Asia/Tokyo]"], MOMENT),
    **dict.fromkeys(["date32", "date64"], MOMENT.date()),
    **dict.fromkeys(["duration[s]", "duration[ns]"], datetime.timedelta(seconds=3)),
    **dict.fromkeys(["decimal128(5, 2)", "decimal256(5, 2)", "decimal256(50, 2)"], decimal.Decimal("1.25")),
    **dict.fromkeys(["binary", "large_binary", "binary_view"], b"\x00\xff"),
    **({} if datasets.__version__.startswith("5.0.") else {"fixed_size_binary[2]": b"\x00\xff"}),
    **dict.fromkeys(["string", "large_string", "string_view"], "é"),
}
NEWER = {"Mesh": {}, "BioSequence": {"format": "fastq"}, "BioStructure": {"format": "mmcif"}}  # than the oldest tested
# Each feature that holds no other, with a value in the form that Arrow stores.
LEAVES = [
    *((Value(dtype), value) for dtype, value in VALUES.items()),
    (Value("int32", id="key"), 1),
    (PETS, 1),
    (ClassLabel(names=["no", "1", "null", "a: b"], id="answer"), -1),
    (Json(), '{"a":[1,null]}'),
    (Json(decode=False), "[1]"),
    (datasets.Translation(["fr", "en"]), {"en": "cat", "fr": "chat"}),
    (datasets.TranslationVariableLanguages(["fr", "en"]), {"language": ["en"], "translation": ["cat"]}),
    (datasets.TranslationVariableLanguages(), {"language": ["en"], "translation": ["cat"]}),
    (datasets.Array2D((1, 2), "float32"), [[1.0, 2.0]]),
    (datasets.Array2D((None, 1), "string"), [["a"], ["b"]]),
    (datasets.Array3D((None, 1, 2), "uint8"), [[[1, 2]]]),
    (datasets.Array4D((1, 1, 1, 1), "bool"), [[[[True]]]]),
    (datasets.Array5D((1, 1, 1, 1, 2), "int64"), [[[[[1, 2]]]]]),
    (Image(), FILE),
    (Image(mode="L", decode=False), FILE),
    (datasets.Audio(), FILE),
    (datasets.Audio(sampling_rate=8000, num_channels=1, stream_index=0, decode=False), FILE),
    (datasets.Video(), FILE),
    (datasets.Video(stream_index=0, dimension_order="NHWC", num_ffmpeg_threads=2, device=None), FILE),
    (datasets.Pdf(), FILE),
    (datasets.Nifti(decode=False), FILE),
    *((getattr(datasets, name)(**options), FILE) for name, options in NEWER.items() if hasattr(datasets, name)),
]
NESTABLE = [leaf for leaf in LEAVES if leaf[1] is not None]  # pyarrow's cast breaks a list of structs with a null type


def storage(kind):
    if isinstance(kind, pa.BaseExtensionType):
        return storage(kind.storage_type)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, storage(field.type)) for field in kind])
    if pa.types.is_large_list(kind):
        return pa.large_list(storage(kind.value_type))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(storage(kind.value_type), getattr(kind, "list_size", -1))
    return kind


def table_of(features, **columns):
    schema = Features(features).arrow_schema
    arrays = [pa.array(columns[field.name], storage(field.type)).cast(field.type) for field in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def has_views(feature):
    return "_view" in repr(feature)


def assert_survives(columns, suffix):
    features = Features({f"c{number}": feature for number, (feature, _) in enumerate(columns)})
    table = table_of(features, **{f"c{number}": [value, value] for number, (_, value) in enumerate(columns)})
    if any(map(has_views, features.values())):
        suffix = "arrow"  # pyarrow cannot write views as `to_parquet` asks it to
    with tempfile.TemporaryDirectory() as root:
        file, place = Path(root, f"in.{suffix}"), Folder(Path(root, "out"))
        if suffix == "parquet":
            datasets.Dataset(table).to_parquet(file, batch_size=10)  # its own estimate fails on a Translation
        else:
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
        shardmill.push(file, place.location)
        repacked = place.another()
        shardmill.push(place.location, repacked.location)
        for destination in (place, repacked):
            loaded = load_dataset(destination, split="train")
            assert dict(loaded.features) == dict(features)
            assert [name for name in features if not loaded.data.table[name].equals(table[name])] == []


def containers(inner):
    def struct(fields):
        return {name: field[0] for name, field in fields.items()}, {name: field[1] for name, field in fields.items()}

    return st.one_of(
        st.builds(lambda item, size: (List(item[0]), [item[1]] * size), inner, st.integers(0, 2)),
        st.builds(lambda item, size: (List(item[0], length=size), [item[1]] * size), inner, st.integers(1, 2)),
        st.builds(lambda item: (LargeList(item[0]), [item[1]]), inner),
        st.dictionaries(st.sampled_from(["name", "dtype", "list", "path"]), inner, min_size=1).map(struct),
    )


def test_every_feature_of_the_library_is_tried():
    tried = {type(feature).__name__ for feature, _ in LEAVES} | {"List", "LargeList"}
    assert tried == set(datasets.features.features._FEATURE_TYPES)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_every_feature_survives_a_push_and_a_repacking(suffix):
    assert_survives([leaf for leaf in LEAVES if suffix == "arrow" or not has_views(leaf[0])], suffix)


@settings(max_examples=6, phases=[Phase.generate])
@given(
    st.lists(containers(st.recursive(st.sampled_from(NESTABLE), containers, max_leaves=4)), min_size=6, max_size=6),
    st.sampled_from(["parquet", "arrow"]),
)
def test_nested_features_survive(columns, suffix):
    assert_survives(columns, suffix)


def test_json_comes_back_as_objects(hub):
    rows = [{"depth": 2}, None, {"mode": ["slow"]}]
    shardmill.push(datasets.Dataset.from_dict({"args": rows}, Features({"args": Json()})).data.table, hub.location)
    assert list(load_dataset(hub, split="train")["args"]) == rows


def saved_as(features, **columns):
    return pa.table(columns).replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def test_features_as_older_versions_saved_them(folder):
    label = {"_type": "ClassLabel", "names": ["cat", "dog"], "num_classes": 2, "names_file": None, "id": None}
    saved = {
        "objects": {"_type": "Sequence", "feature": {"kind": label}, "length": -1, "id": None},
        "tags": [label],
        "sound": {"_type": "Audio", "sampling_rate": None, "mono": True, "decode": True, "id": None},
    }
    shardmill.push(saved_as(saved, objects=[{"kind": [1]}], tags=[[0]], sound=[FILE]), folder.location)
    expected = {"objects": {"kind": List(PETS)}, "tags": List(PETS), "sound": datasets.Audio()}
    assert load_dataset(folder, split="train").features == expected


def test_a_saved_feature_that_is_stale_unknown_or_broken_is_left_out(folder):
    saved = {"a": {"_type": "Json"}, "b": {"_type": "Hologram"}, "c": {"_type": "ClassLabel"}, "d": 5, "e": []}
    shardmill.push(saved_as(saved, **{name: [1] for name in saved}), folder.location)
    assert load_dataset(folder, split="train").features == dict.fromkeys(saved, Value("int64"))


def test_a_column_keeps_its_feature_where_that_of_new_rows_means_the_same(folder):
    columns = {"args": ["{}"], "picture": [FILE], "tags": [[0]]}
    first = {"args": Value("string"), "picture": Image(), "tags": List(PETS)}
    later = {"args": Json(), "picture": Image(decode=False), "tags": LargeList(PETS)}
    shardmill.push(table_of(first, **columns), folder.location, "monday")
    shardmill.push(table_of(later, **columns | {"tags": [[1]]}), folder.location, "tuesday")
    loaded = load_dataset(folder, split="train")
    assert loaded.features == first
    assert loaded.data.to_pydict() == {"args": ["{}"] * 2, "picture": [FILE] * 2, "tags": [[0], [1]]}


def test_media_within_a_struct_is_embedded_though_the_dataset_had_no_feature_for_it(tmp_path, folder):
    (tmp_path / "dot.png").write_bytes(b"dot")
    shardmill.push({"box": [{"crop": FILE}]}, folder.location, "monday")
    named = {"bytes": None, "path": str(tmp_path / "dot.png")}
    shardmill.push(table_of({"box": {"crop": Image()}}, box=[{"crop": named}]), folder.location, "tuesday")
    boxes = shardmill.load(folder.location).to_table()["box"].to_pylist()
    assert boxes == [{"crop": FILE}, {"crop": {"bytes": b"dot", "path": "dot.png"}}]


def test_a_struct_with_a_feature_may_gain_a_field_but_not_change_its_labels(folder):
    shardmill.push(table_of({"box": {"kind": PETS}}, box=[{"kind": 1}]), folder.location)
    wider = {"box": {"kind": PETS, "area": Value("float32")}}
    shardmill.push(table_of(wider, box=[{"kind": 0, "area": 2.0}]), folder.location, allow_new_columns=True)
    assert load_dataset(folder, split="train").features == wider
    swapped = table_of({"box": wider["box"] | {"kind": ClassLabel(names=["dog", "cat"])}}, box=[{"kind": 1, "area": 3}])
    with pytest.raises(ShardmillError, match='column "box" has other class labels'):
        shardmill.push(swapped, folder.location)


def test_a_column_of_whole_seconds_refuses_what_datasets_could_not_load(tmp_path, folder):
    pq.write_table(table_of({"at": Value("timestamp[s]")}, at=[MOMENT]), tmp_path / "in.parquet")
    shardmill.push(tmp_path / "in.parquet", folder.location)
    shardmill.push({"at": pa.array([1000], pa.timestamp("ms"))}, folder.location)
    with pytest.raises(ShardmillError, match='row 1: column "at" has a fraction of a second'):
        shardmill.push({"at": pa.array([2000, 2001], pa.timestamp("ms"))}, folder.location)
    assert len(load_dataset(folder, split="train")) == 2


def test_media_paths_are_embedded_at_any_depth(tmp_path, folder, caplog):
    (tmp_path / "dot.png").write_bytes(b"dot")
    (tmp_path / "download").write_bytes(b"\x89PNG")
    absolute, relative = ({"bytes": None, "path": path} for path in (str(tmp_path / "dot.png"), "download"))
    url = {"bytes": None, "path": "https://127.0.0.1/dot.png"}
    features = {"one": Image(), "deep": List({"pair": List(datasets.Pdf(), length=2), "n": Value("int8")})}
    deep = [None, [], [{"pair": [FILE, relative], "n": 1}, {"pair": [absolute, None], "n": 2}]]
    pq.write_table(table_of(features, one=[absolute, None, url], deep=deep), tmp_path / "in.parquet")
    shardmill.push(tmp_path / "in.parquet", folder.location)
    dot, download = {"bytes": b"dot", "path": "dot.png"}, {"bytes": b"\x89PNG", "path": "download"}
    assert shardmill.load(folder.location).to_table().to_pydict() == {
        "one": [dot, None, url],
        "deep": [None, [], [{"pair": [FILE, download], "n": 1}, {"pair": [dot, None], "n": 2}]],
    }
    assert caplog.text.count('column "one" names media by URL') == 1


@pytest.mark.parametrize(("name", "fault"), [("gone.png", "is not a file"), ("notes", "does not look like media")])
def test_a_path_that_cannot_be_embedded_is_refused_on_any_night(tmp_path, folder, name, fault):
    (tmp_path / "notes").write_text("private")
    named = {"bytes": None, "path": str(tmp_path / name)}
    table = table_of({"crops": List(Image())}, crops=[[FILE, FILE], [named]])
    with pytest.raises(ShardmillError, match=f'row 1: column "crops" names .*{name}, which {fault}'):
        shardmill.push(table, folder.location)
    shardmill.push(table[:1], folder.location, "monday")
    with pytest.raises(ShardmillError, match=f'row 0: column "crops" names .*{name}, which {fault}'):
        shardmill.push(table[1:], folder.location, "tuesday")
    assert shardmill.load(folder.location).to_table()["crops"].to_pylist() == [[FILE, FILE]]


def test_renamed_columns_keep_their_own_features(cli, tmp_path, folder):
    sizes = ClassLabel(names=["small", "large"])
    pq.write_table(table_of({"a": PETS, "b": sizes, "c": Json()}, a=[0], b=[1], c=["{}"]), tmp_path / "in.parquet")
    renames = ["--rename", "a=b", "--rename", "b=a", "--rename", "c=args"]
    cli.json("push", tmp_path / "in.parquet", "--to", folder.location, *renames)
    assert load_dataset(folder, split="train").features == {"b": PETS, "a": sizes, "args": Json()}
