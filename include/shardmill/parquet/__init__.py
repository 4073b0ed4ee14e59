"""Writing and decoding Parquet: the choice of encodings, row groups, splicing, and dense tensors."""
