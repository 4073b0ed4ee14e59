"""A remote file as a seekable stream that reads ahead."""

from fsspec.spec import AbstractBufferedFile

from shardmill.errors import StoreError


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """fsspec calls its storage `fs`."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        if start == end:
            return b""
        data: bytes = self.fs.read(self.path, start, end - start)
        if len(data) != end - start:
            raise StoreError(f"{self.fs.location}/{self.path} changed while it was read.")
        return data
