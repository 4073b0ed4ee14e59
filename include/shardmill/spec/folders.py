"""A folder of specs, in which one may name another."""

from dataclasses import dataclass, field
from pathlib import Path

from shardmill.errors import SpecError
from shardmill.spec.keys import Spec
from shardmill.spec.loading import SUFFIXES, load_spec


@dataclass
class SpecFolder:
    """The sound specs of a folder and their files, by name, and what is wrong with the others."""

    specs: dict[str, Spec] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def refuse(self, name: str, reason: str) -> None:
        del self.specs[name]
        self.problems.append(f"{self.files.pop(name)}: {reason}")


def load_folder(folder: Path) -> SpecFolder:
    found = SpecFolder(problems=[] if folder.is_dir() else [f"{folder} is not a folder of specs."])
    for file in sorted(path for path in folder.resolve().glob("[!.]*") if path.suffix.lower() in SUFFIXES):
        try:
            spec = load_spec(file)
        except SpecError as error:
            found.problems.append(str(error))
            continue
        if spec.name in found.specs:
            found.problems.append(f"{file}: name: another DAG is already called {spec.name}.")
        else:
            found.specs[spec.name] = spec
            found.files[spec.name] = file
    for name in [name for name in found.specs if _follows_itself(name, found.specs)]:
        found.refuse(name, f"after: this leads back to {name}, so its runs would never end.")
    return found


def _follows_itself(name: str, specs: dict[str, Spec]) -> bool:
    upstream = specs[name].after
    for _ in specs:
        if upstream == name or upstream not in specs:
            break
        upstream = specs[upstream].after
    return upstream == name
