"""The bytes of a Parquet file: its footer, page headers and pages."""
