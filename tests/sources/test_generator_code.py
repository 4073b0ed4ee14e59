"""A receipt vouches for the source that ran: an edit to any of it is run, and no other file counts."""

import importlib
import json
import os
import py_compile
import shutil
import sys

import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.pipeline import staged
from shardmill.pipeline.publish import publish
from shardmill.pipeline.run import resume
from shardmill.pipeline.verify_run import verify
from shardmill.pipeline.work import work
from shardmill.runtime.threads import parallel_map
from shardmill.sources.source import Worker
from tests.support.projects import Project, ids, opened, restart_python, write

TEMPLATE = """
import importlib, importlib.util, pathlib, sys

HERE = pathlib.Path(__file__).parent

def load(file):
    spec = importlib.util.spec_from_file_location("anonymous", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
{top}

def generate(chunk):
    {body}
    with open(HERE / "calls", "a") as calls:
        print(chunk.index, file=calls)
    yield {{"id": [helper.VALUE + chunk.index]}}
"""
IMPORTS = [
    ("helper.py", "import helper"),
    ("helper.py", "helper = importlib.import_module('hel' + 'per')"),
    ("lib/inner/helper.py", "from lib.inner import helper"),
    ("src/lib/helper.py", "sys.path.append(str(HERE / 'src/lib')); import helper"),
    ("../common/helper.py", "sys.path.insert(0, str(HERE / '../common')); import helper"),
    ("plug-ins/helper.py", "helper = load(HERE / 'plug-ins/helper.py')"),
]


def spec(project, place, top="", body="", chunks=2, **keys):
    return project.spec(place, chunks=chunks, code=TEMPLATE.format(top=top, body=body), incremental=True, **keys)


def deploy(file, value):
    """Write a helper that has the same size and time whatever its value, so that old bytecode looks fresh."""
    write(file, f"VALUE = {value}\n")
    os.utime(file, (1_700_000_000, 1_700_000_000))


@pytest.mark.parametrize("where", ["top", "body"])
@pytest.mark.parametrize(("name", "statement"), IMPORTS)
@pytest.mark.slow
def test_an_edited_helper_is_run_however_it_is_imported(project, folder, name, statement, where):
    deploy(helper := project.folder / name, 10)
    py_compile.compile(helper)
    spec(project, folder, **{where: statement}).run("p")
    assert ids(folder) == [10, 11] and project.calls() == [0, 1]

    write(helper.with_name("unused.py"), "VALUE = 0\n")
    restart_python()
    assert not project.run("p").changed and project.calls() == []

    for value, before_the_run in [(20, restart_python), (30, lambda: None)]:
        deploy(helper, value)
        before_the_run()
        assert "2 published chunks, because of a change to the generator's code" in project.run("p").warnings[0]
        assert ids(folder) == [value, value + 1]


@pytest.mark.parametrize("where", ["top", "body"])
@pytest.mark.parametrize("name_and_statement", [IMPORTS[0], IMPORTS[4]])
def test_a_copy_of_a_project_keeps_its_chunks_and_goes_by_its_own_files(tmp_path, folder, name_and_statement, where):
    name, statement = name_and_statement
    project = Project(tmp_path / "original" / "specs")
    deploy(project.folder / name, 10)
    spec(project, folder, **{where: statement}).run("p")
    assert not any(b"original" in data or tmp_path.name.encode() in data for data in folder.files().values())

    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert not shardmill.run(tmp_path / "copy/specs/spec.yaml", "p").changed
    deploy(tmp_path / "copy/specs" / name, 20)
    shardmill.run(tmp_path / "copy/specs/spec.yaml", "p")
    assert ids(folder) == [20, 21]


def test_receipts_list_the_modules_of_their_own_process_and_no_others(project, folder):
    deploy(project.folder / "helper.py", 10)
    write(project.folder / "lib/late.py", "import json, wave\n")
    spec(project, folder, top="import helper, numpy", body="if chunk.index: import lib.late").run("p")
    manifest = json.loads(opened(folder.location).current_snapshot().manifest("p").dump())
    assert list(manifest["modules"]) == ["helper.py", "rows.py"]
    assert [list(chunk["depends_on"].get("modules", {})) for chunk in manifest["chunks"]] == [[], ["lib/late.py"]]

    project.calls()
    write(project.folder / "lib/late.py", "import json\n")
    project.run("p")
    assert project.calls() == [1]


def test_a_module_that_a_library_writes_for_itself_does_not_count(project, folder, tmp_path, monkeypatch):
    library = "import sys, tempfile\nwith tempfile.TemporaryDirectory() as folder:\n"
    library += "    open(folder + '/kernel.py', 'w').close()\n    sys.path.append(folder)\n    import kernel\n"
    write(tmp_path / "target/compiler.py", library)
    write(tmp_path / "target/compiler-1.dist-info/RECORD", "compiler.py,,\n")
    monkeypatch.syspath_prepend(tmp_path / "target")
    deploy(project.folder / "helper.py", 10)
    spec(project, folder, body="import helper, compiler").run("p")
    assert sys.modules.pop("compiler").kernel
    restart_python()
    assert not project.run("p").changed and project.calls() == [0, 1]


@pytest.mark.parametrize("where", ["top", "body"])
def test_two_specs_never_share_a_helper_even_side_by_side(tmp_path, folder, monkeypatch, where):
    places, projects = [folder, folder.another()], [Project(tmp_path / name) for name in "ab"]
    for value, project, place in zip([10, 20], projects, places, strict=True):
        deploy(project.folder / "helper.py", value)
        spec(project, place, **{where: "import helper"})
    monkeypatch.syspath_prepend(projects[0].folder)  # as in a notebook that was started there
    parallel_map(lambda project: project.run("p"), projects)
    assert [ids(place) for place in places] == [[10, 11], [20, 21]]


def test_a_notebook_keeps_its_own_imports_and_the_run_takes_the_edit(project, folder, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    deploy(project.folder / "helper.py", 10)
    mine, path = importlib.import_module("helper"), list(sys.path)
    deploy(project.folder / "helper.py", 20)
    spec(project, folder, top="import helper; sys.path.append(str(HERE / 'lib'))").run("p")
    assert ids(folder) == [20, 21]

    with pytest.raises(ShardmillError, match="declared under `columns`") as held:
        spec(project, folder, top="import helper", columns={"absent": "int8"}).run("p")
    assert held.traceback and sys.modules.pop("helper") is mine and sys.path == path


def test_a_helper_that_puts_an_object_in_its_own_place_is_run_as_edited(project, folder):
    spec(project, folder, top="import helper")
    for value in (10, 20):
        code = f"import sys, types\nsys.modules[__name__] = types.SimpleNamespace(VALUE={value})\n"
        write(project.folder / "helper.py", code)
        project.run("p")
        assert ids(folder) == [value, value + 1]


def test_a_helper_that_has_not_changed_is_imported_once(project, folder):
    write(project.folder / "helper.py", "VALUE = 10\nopen(__file__ + '.imports', 'a').write('x')\n")
    spec(project, folder, top="import helper").run("p")
    project.run("q")
    assert (project.folder / "helper.py.imports").read_text() == "x" and ids(folder) == [10, 11, 10, 11]


@pytest.mark.parametrize("place", ["lib", "site-packages"])
def test_a_generator_in_a_package_is_run_as_edited(project, folder, tmp_path, monkeypatch, place):
    package = tmp_path / "elsewhere" / place / "makers"
    write(package / "__init__.py", "")
    write(package / "rows.py", "def generate(chunk):\n    from . import helper\n    yield {'id': [helper.VALUE]}\n")
    monkeypatch.syspath_prepend(package.parent)
    project.spec(folder, source={"python": "makers.rows:generate"}, incremental=True)
    for value in (10, 20):
        deploy(package / "helper.py", value)
        project.run("p")
        assert ids(folder) == [value]
    write(package / "unused.py", "")
    restart_python()
    assert not project.run("p").changed


def test_a_function_without_a_source_file_needs_a_version(project, folder, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "generate", lambda chunk: {"id": [7]}, raising=False)
    with pytest.raises(ShardmillError, match=r"an edit to it would go unseen.*set `source.version`"):
        project.spec(folder, source={"python": "__main__:generate"}).run("p")
    project.spec(folder, source={"python": "__main__:generate", "version": 1}).run("p")
    assert ids(folder) == [7]


def test_a_generator_may_run_another_spec(project, folder, tmp_path):
    inner, inner_place = Project(tmp_path / "inner"), folder.another()
    deploy(inner.folder / "helper.py", 50)
    spec(inner, inner_place, top="import helper")
    deploy(project.folder / "helper.py", 10)
    body = f"import shardmill; shardmill.run({str(inner.path)!r}, 'p'); import helper"
    spec(project, folder, body=body).run("p")
    assert ids(folder) == [10, 11] and ids(inner_place) == [50, 51]


def test_a_module_that_only_a_forked_pool_imports_counts(project, folder):
    code = """
import multiprocessing

def value(number):
    import helper
    return helper.VALUE + number

def generate(chunk):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        yield {"id": pool.map(value, [0, 1])}
"""
    project.spec(folder, code=code, incremental=True)
    for value, reused in [(10, 0), (10, 1), (20, 0)]:
        deploy(project.folder / "helper.py", value)
        assert project.run("p").reused_chunks == reused and ids(folder) == [value, value + 1]


@pytest.mark.parametrize("overruled_by", ["version", "keep_finished"])
def test_the_user_can_overrule_an_edit_to_a_module_that_is_imported_late(project, folder, overruled_by):
    version = {"version": 1} if overruled_by == "version" else {}
    deploy(project.folder / "helper.py", 10)
    spec(project, folder, body="import helper", source={"python": "rows.py:generate", **version}).run("p")
    deploy(project.folder / "helper.py", 20)
    project.run("p", keep_finished=overruled_by == "keep_finished")
    assert not project.run("p").changed and ids(folder) == [10] and project.calls() == [0]
    deploy(project.folder / "helper.py", 30)
    project.run("p")
    assert ids(folder) == [10 if version else 30]


def test_unpublished_chunks_are_not_reused_after_an_edit_to_a_module_that_is_imported_late(project, folder):
    deploy(project.folder / "helper.py", 10)
    spec(project, folder, body="import helper; assert not (chunk.index and (HERE / 'down').exists())")
    (project.folder / "down").touch()
    for value, calls in [(10, [0]), (10, []), (20, [0])]:
        deploy(project.folder / "helper.py", value)
        with pytest.raises(ShardmillError, match="chunk 1: the generator raised AssertionError"):
            project.run("p")
        assert project.calls() == calls
    (project.folder / "down").unlink()
    project.run("p")
    assert ids(folder) == [20, 21] and project.calls() == [1]


def run_in_stages(project, stages):
    ticket = project.planned("p", "run").ticket
    run = resume(ticket, Worker(project.folder))
    for stage in (staged.generate_chunks, staged.encode_chunks):
        restart_python()
        stage(resume(ticket, Worker(project.folder)), run.plan.chunks, stages)
    staged.upload_chunks(run, run.plan.chunks, stages, "to0")
    publish(run, verify(run))
    staged.clean_up(run, stages)


@pytest.mark.parametrize("mode", ["processes", "staged"])
@pytest.mark.slow
def test_other_processes_run_the_source_and_report_it(project, folder, tmp_path, mode):
    spec(project, folder, body="import helper")
    for value, calls in [(10, [0, 1]), (10, []), (20, [0, 1])]:
        deploy(project.folder / "helper.py", value)
        if value == 10:
            py_compile.compile(project.folder / "helper.py")
        project.run("p", processes=2) if mode == "processes" else run_in_stages(project, tmp_path / "stages")
        assert ids(folder) == [value, value + 1] and sorted(project.calls()) == calls


def worker_with_copy(project, tmp_path, value):
    shutil.copytree(project.folder, tmp_path / "worker")
    deploy(tmp_path / "worker" / "helper.py", value)
    return Worker(tmp_path / "worker")


def test_a_worker_with_another_copy_of_a_helper_is_refused(project, folder, tmp_path):
    deploy(project.folder / "helper.py", 10)
    ticket = spec(project, folder, top="import helper").planned("p", "run").ticket
    with pytest.raises(ShardmillError, match="is not here what it was when the run was planned"):
        work(resume(ticket, worker_with_copy(project, tmp_path, 20)), [0])


def test_a_worker_may_import_more_than_the_planner(project, folder, tmp_path):
    deploy(project.folder / "helper.py", 10)
    spec(project, folder, top="if HERE.name == 'worker': import helper")
    ticket = project.planned("p", "run").ticket
    work(run := resume(ticket, worker_with_copy(project, tmp_path, 10)), [0, 1])
    publish(run, verify(run))
    assert ids(folder) == [10, 11] and not project.run("p").changed


def test_chunks_from_two_versions_of_a_late_import_are_not_published_together(project, folder, tmp_path):
    deploy(project.folder / "helper.py", 10)
    ticket = spec(project, folder, body="import helper").planned("p", "run").ticket
    work(run := resume(ticket, Worker(project.folder)), [0])
    work(resume(ticket, worker_with_copy(project, tmp_path, 20)), [1])
    with pytest.raises(ShardmillError, match=r"chunks 0 and 1 were made with different versions of helper\.py"):
        verify(run)
    assert project.run("p").reused_chunks == 1 and ids(folder) == [10, 11]
