"""The formats of input files. To add one, write its parser in `inputs/formats/`, and give it a line in `FORMATS`.

Specs and the command line's help read this table too, so it names the parsers without importing them.
"""

import re
from dataclasses import dataclass

from shardmill.errors import DataError


@dataclass(frozen=True)
class FormatEntry:
    """One format, and the files that are in it."""

    extensions: str  # separated by spaces
    parser: str | None = None  # a subclass of `InputFormat` in `inputs/formats/`, as module:name
    media: str | None = None  # in place of a parser: each file makes one row, in a column of this name
    may_be_empty: bool = False  # a file without rows is well formed, and so is no sign of a fault


FORMATS = {
    "parquet": FormatEntry("parquet pq", "parquet_files:ParquetFormat", may_be_empty=True),
    "arrow": FormatEntry("arrow arrows feather ipc", "arrow_files:ArrowFormat", may_be_empty=True),
    "json": FormatEntry("json jsonl ndjson", "json_files:JsonFormat"),
    "jsonl": FormatEntry("", "json_files:JsonFormat"),  # says that even a file's only line is one row
    "csv": FormatEntry("csv tsv", "csv_files:CsvFormat"),
    "npy": FormatEntry("npy", "numpy_files:NpyFormat"),
    "npz": FormatEntry("npz", "numpy_files:NpzFormat"),
    "text": FormatEntry("txt", "text_files:TextFormat"),
    "webdataset": FormatEntry("tar", "webdataset_files:WebDatasetFormat"),
    "imagefolder": FormatEntry("png jpg jpeg webp gif bmp tif tiff ppm pgm pbm avif", media="image"),
    "audiofolder": FormatEntry("wav flac mp3 ogg opus m4a aif aiff", media="audio"),
}

# A cell may name such a file to have it embedded, but a folder of them is no input.
_OTHER_MEDIA = """
    apng dcm exr heic heif ico j2k jfif jp2 jxl pnm psd tga  aac au caf oga sph wma
    avi flv m4v mkv mov mp4 mpeg mpg ogv webm wmv  pdf nii glb gltf obj off ply stl
    cif ent mmcif pdb embl fa faa fasta fastq fna fq gb gbk genbank
"""

FORMAT_BY_EXTENSION = {extension: name for name, entry in FORMATS.items() for extension in entry.extensions.split()}
MEDIA_EXTENSIONS = {
    *(extension for extension, name in FORMAT_BY_EXTENSION.items() if FORMATS[name].media),
    *_OTHER_MEDIA.split(),
}


_SIGNATURES = {
    "png apng": rb"\x89PNG",
    "jpg jpeg jfif": rb"\xff\xd8\xff",
    "gif": rb"GIF8",
    "bmp": rb"BM.{4}\0{4}",
    "tif tiff": rb"II[*+]\0|MM\0[*+]",
    "ppm pgm pbm pnm": rb"P[1-7]\s",
    "webp wav avi": rb"(RIFF|RF64).{4}(WEBP|WAVE|AVI )",
    "avif heic heif m4a m4v mov mp4": rb".{4}ftyp",
    "flac": rb"fLaC",
    "mp3 aac": rb"ID3|\xff[\xe0-\xfd]",
    "ogg opus oga ogv": rb"OggS",
    "aif aiff": rb"FORM.{4}AIF",
    "mkv webm": rb"\x1a\x45\xdf\xa3",
    "pdf": rb"%PDF",
}
SIGNATURE_BYTES = 12


def extensions_that_fit(first_bytes: bytes) -> set[str]:
    """Return the extensions of the media formats whose files start so."""
    fitting = [extensions for extensions, pattern in _SIGNATURES.items() if re.match(pattern, first_bytes, re.DOTALL)]
    return {extension for extensions in fitting for extension in extensions.split()}


MAX_POINTER_BYTES = 1024
_POINTERS = {b"version https://git-lfs.github.com/spec/": "git lfs pull", b"/annex/objects/": "git annex get"}


def refuse_pointer(name: object, content: bytes) -> None:
    """Refuse a file that only stands for its content, in a clone that has not fetched that."""
    for start, command in _POINTERS.items():
        if content.startswith(start) and len(content) < MAX_POINTER_BYTES:
            raise DataError(f"{name} is only a pointer to its content.", f"Fetch that with `{command}`.")
