"""Reads and replaces the texts in a PNG file, and leaves all its other bytes as they are."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from .graph import NotAWorkflow

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TEXT_KINDS = b"tEXt", b"zTXt", b"iTXt", b"comf"  # ComfyUI uses the last in animated pictures
_HEADER_BYTES = 8  # the length and the kind
_CHECKSUM_BYTES = 4
_DAMAGED = "the picture is cut off or damaged"


@dataclass(frozen=True)
class Chunk:
    kind: bytes
    raw: bytes
    """All its bytes, with the header and the checksum."""

    @property
    def keyword(self) -> bytes:
        """The name of its text, or nothing if it holds no text."""
        return self._data.partition(b"\0")[0] if self.kind in _TEXT_KINDS else b""

    @property
    def _data(self) -> bytes:
        return self.raw[_HEADER_BYTES:-_CHECKSUM_BYTES]

    def text(self, max_bytes: int) -> bytes:
        """Return its text in UTF-8. A compressed one is cut off at `max_bytes`."""
        _, _, text = self._data.partition(b"\0")
        is_compressed = False
        if self.kind == b"zTXt":
            is_compressed = True
            text = text[1:]  # after the compression method
        elif self.kind == b"iTXt":
            is_compressed = text.startswith(b"\1")
            text = text[2:].split(b"\0", 2)[-1]  # after two flags, a language and a translation
        if is_compressed:
            try:
                text = zlib.decompressobj().decompress(text, max_bytes)
            except zlib.error:
                raise NotAWorkflow(_DAMAGED) from None
        try:
            text.decode()
        except UnicodeDecodeError:  # the standard has Latin-1 here, but many programs write UTF-8
            return text.decode("latin-1").encode()
        return text

    def with_text(self, text: bytes) -> bytes:
        """Return the bytes of an uncompressed chunk with the same keyword and this text."""
        kind = self.kind if self.kind == b"comf" else b"tEXt"
        data = self.keyword + b"\0" + text
        length = struct.pack(">I", len(data))
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return length + kind + data + checksum


def chunks(picture: bytes) -> Iterator[Chunk]:
    """Yield a picture's chunks. Whatever follows the last one comes with it."""
    start = len(SIGNATURE)
    while True:
        header = picture[start : start + _HEADER_BYTES]
        length = int.from_bytes(header[:4], "big")
        kind = header[4:]
        if kind == b"IEND":
            yield Chunk(kind, picture[start:])
            return
        end = start + _HEADER_BYTES + length + _CHECKSUM_BYTES
        if end > len(picture) or not kind.isalpha():
            raise NotAWorkflow(_DAMAGED)
        yield Chunk(kind, picture[start:end])
        start = end
