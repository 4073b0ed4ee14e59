"""Keeping deleted rows out of a dataset: finding them in shards, and rewriting those shards without them."""
