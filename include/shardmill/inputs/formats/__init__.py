"""A parser for each format of input files. `input_formats.py` lists them."""
