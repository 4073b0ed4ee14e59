"""The formats of input files.

A new format is a module here with a subclass of `InputFormat`, and an entry in `FORMATS`. Its name also goes in
`spec.keys.Format`, and its extensions in `metadata.layout`.
"""

from shardmill.inputs.formats.arrow_files import ArrowFormat
from shardmill.inputs.formats.base import InputFormat
from shardmill.inputs.formats.csv_files import CsvFormat
from shardmill.inputs.formats.json_files import JsonFormat
from shardmill.inputs.formats.numpy_files import NpyFormat, NpzFormat
from shardmill.inputs.formats.parquet_files import ParquetFormat
from shardmill.inputs.formats.text_files import TextFormat
from shardmill.inputs.formats.webdataset_files import WebDatasetFormat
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
