"""A nightly schedule, and the partitions of its last runs."""

from datetime import UTC, datetime, timedelta

NOW = datetime.now(UTC)
NIGHTLY = f"0 {(NOW - timedelta(hours=6)).hour} * * *"  # last due some hours ago, whenever the tests run


def night(ago):
    return f"{NOW - timedelta(days=ago, hours=6):%Y-%m-%d}"
