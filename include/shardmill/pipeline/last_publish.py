"""What Airflow last published. A folder that has vanished looks like a new one, unless someone remembers it."""

from shardmill.locations import Location
from shardmill.metadata.records import Record
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import counted
from shardmill.storage.local_files import recall, remember


class LastPublish(Record):
    partition: str = ""
    rows: int = 0  # of that partition
    partitions: int = 0  # that the dataset then had

    def loss_at(self, primary: Snapshot) -> str | None:
        """Say what is gone, if this is no longer that dataset. A head remembers even dropped partitions."""
        known = len(primary.head.states())
        if known >= self.partitions:
            return None
        return (
            f"{primary.location} holds {counted(known, 'partition') if known else 'nothing'}, but had "
            f"{counted(self.partitions, 'partition')} when Airflow published {self.partition}."
        )


def remember_publish(primary: Location, publish: LastPublish) -> None:
    """Keep it on this machine too, where commands that know nothing of Airflow find it."""
    remember({_key(primary): publish.model_dump_json()})


def recall_publish(primary: Location) -> LastPublish:
    return LastPublish.model_validate_json(recall([_key(primary)]).get(_key(primary), "{}"))


def _key(primary: Location) -> str:
    return f"last publish at {primary}"
