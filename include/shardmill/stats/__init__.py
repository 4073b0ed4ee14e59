"""What a dataset holds: rows, sizes and tokens."""
