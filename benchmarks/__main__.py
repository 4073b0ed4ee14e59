import subprocess
import sys

PARTS = (
    "encode",
    "decode",
    "files",
    "small_files",
    "choice",
    "memory",
    "engine",
    "alter",
    "transfer",
    "scale",
    "quotas",
    "read",
    "training",
    "loader",
    "wide",
    "shuffle",
    "tokens",
    "overhead",
    "processes",
)

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"There is no part {min(unknown)}. The parts are {', '.join(PARTS)}.")
for part in sys.argv[1:] or PARTS:
    # Each in a process of its own: some point the Hub's client at a test server, which cannot be undone.
    subprocess.run([sys.executable, "-m", f"benchmarks.{part}"], check=True)
