"""From Arrow tables to shards: cut row groups, encode and check them on all cores, and splice them into files."""
