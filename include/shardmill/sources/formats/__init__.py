"""The formats of input files.

A new format is a module here with a subclass of `InputFormat`, and an entry in `FORMATS`. Its name also goes in
`spec.keys.Format`, and its extensions in `metadata.layout`.
"""

from shardmill.sources.formats.arrow_files import ArrowFormat
from shardmill.sources.formats.base import InputFormat
from shardmill.sources.formats.csv_files import CsvFormat
from shardmill.sources.formats.json_files import JsonFormat
from shardmill.sources.formats.numpy_files import NpyFormat, NpzFormat
from shardmill.sources.formats.parquet_files import ParquetFormat
from shardmill.sources.formats.text_files import TextFormat
from shardmill.sources.formats.webdataset_files import WebDatasetFormat
from shardmill.spec.keys import Format

FORMATS: dict[Format, type[InputFormat]] = {
    "npy": NpyFormat,
    "npz": NpzFormat,
    "parquet": ParquetFormat,
    "arrow": ArrowFormat,
    "json": JsonFormat,
    "csv": CsvFormat,
    "text": TextFormat,
    "webdataset": WebDatasetFormat,
}
