"""Making a new shard from a stored one, for `alter` and `delete` alike."""
