"""What `make demo` and `make up` run. AIRFLOW_HOME names the project."""

import os
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("AIRFLOW_HOME", ".")).resolve()
SPECS = HOME / "include" / "specs"
AIRFLOW = str(Path(sys.executable).with_name("airflow"))


def log_file(name: str) -> Path:
    (folder := HOME / ".state" / "logs").mkdir(parents=True, exist_ok=True)
    return folder / f"{name}.log"


def airflow(log: str, *arguments: str) -> None:
    """Run one Airflow command, whose chatter is shown only if it fails."""
    with log_file(log).open("w") as output:
        failed = subprocess.run([AIRFLOW, *arguments], stdout=output, stderr=subprocess.STDOUT).returncode
    if failed:
        last = "\n".join(log_file(log).read_text().splitlines()[-30:])
        sys.exit(f"{last}\n\n`airflow {' '.join(arguments)}` failed. Its whole output is in {log_file(log)}.")
