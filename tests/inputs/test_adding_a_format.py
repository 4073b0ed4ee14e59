"""An input format is one file and one table entry, as docs/development.md says."""

import os
import re
import shutil
import subprocess
import sys

import shardmill
from tests.support.projects import ROOT


def test_the_format_that_the_manual_adds_is_known_everywhere(tmp_path, folder):
    library = shutil.copytree(ROOT / "include" / "shardmill", tmp_path / "copy" / "shardmill")
    section = (ROOT / "docs" / "development.md").read_text().partition("### An input format")[2]
    parser, entry = re.findall(r"```py\n(.*?)```", section, re.DOTALL)[:2]
    (library / "inputs" / "formats" / "toml_files.py").write_text(parser)
    table = library / "input_formats.py"
    table.write_text(table.read_text().replace("\nFORMATS = {\n", f"\nFORMATS = {{\n{entry}"))

    def command(*arguments):
        environment = os.environ | {"PYTHONPATH": f"{library.parent}{os.pathsep}{os.environ['PYTHONPATH']}"}
        line = [sys.executable, "-m", "shardmill", *arguments]
        return subprocess.check_output(line, cwd=tmp_path, env=environment, text=True)

    assert "toml" in command("push", "--help")

    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "test.toml").write_text('id = [1, 2]\nname = ["a", "b"]\n')
    command("push", "in", "--to", folder.location)
    assert shardmill.load(folder.location, "test").to_table().to_pydict() == {"id": [1, 2], "name": ["a", "b"]}

    (tmp_path / "rows.conf").write_text('id = [3]\nname = ["c"]\n')
    spec = f"name: a\nsource: {{files: rows.conf, format: toml}}\ndestinations: {{out: {folder.location}}}\n"
    (tmp_path / "a.yaml").write_text(spec)
    command("run", "a.yaml")
    assert shardmill.load(folder.location).to_table().to_pydict() == {"id": [3], "name": ["c"]}
