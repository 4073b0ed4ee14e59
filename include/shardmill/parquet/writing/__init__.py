"""From tables to shards: cut into row groups, encoded, checked, and spliced into files."""
