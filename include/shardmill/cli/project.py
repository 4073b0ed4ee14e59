"""Writing a new Airflow project."""

from pathlib import Path

from shardmill.errors import SpecError, disk_errors
from shardmill.runtime.units import listed

_TEMPLATE = Path(__file__).with_name("template")


def write_project(folder: Path) -> list[str]:
    sources = {
        file.relative_to(_TEMPLATE).as_posix().removesuffix(".txt").replace("gitignore", ".gitignore"): file
        for file in sorted(_TEMPLATE.rglob("*.txt"))
    }
    if existing := [name for name in sources if (folder / name).exists()]:
        raise SpecError(f"{folder} already has {listed(existing)}. Nothing was written; choose another folder.")
    with disk_errors(folder):
        for name, source in sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source.read_bytes())
    return list(sources)
