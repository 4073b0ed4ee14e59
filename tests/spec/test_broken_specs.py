"""Whatever is wrong with a spec, the error names its file."""

import pytest

from shardmill.spec import load_spec
from shardmill.spec.loading import load_folder
from tests.support.projects import write

SPEC = "name: {}\nsource: {{files: {}}}\ndestinations: {{to: {}}}\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (SPEC.format("bad", "~data/x", "out"), "Write ~/data/x for a folder in your own home, or ./~data/x"),
        (SPEC.format("bad", "x", "~data/x"), "~data/x"),
        (SPEC.format("bad", "x", "out") + "refresh: !!bool maybe", "cannot be read as a spec: KeyError"),
        (SPEC.format("bad", "x", "out") + "start_date: !!timestamp soon", "cannot be read as a spec"),
    ],
)
def test_the_error_names_the_file_and_spares_the_other_specs(cli, tmp_path, text, said):
    write(tmp_path / "bad.yaml", text)
    write(tmp_path / "good.yaml", SPEC.format("good", "x", "other"))
    found = load_folder(tmp_path)
    (problem,) = found.problems
    assert list(found.specs) == ["good"] and problem.startswith(str(tmp_path / "bad.yaml")) and said in problem
    for command in ("run", "status", "show"):
        assert cli.error(command, tmp_path / "bad.yaml") == f"shardmill: {problem}\n"


def test_the_advice_for_a_folder_whose_name_starts_with_a_tilde_works(cli, tmp_path):
    write(tmp_path / "spec.yaml", SPEC.format("good", "./~data/x", "out"))
    assert load_spec(tmp_path / "spec.yaml").source.files == (f"{tmp_path}/~data/x",)
    assert "or ./~data/x" in cli.error("inspect", "~data/x")
