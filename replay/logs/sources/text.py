"""Splits text files into blocks of complete lines, and stores the parsed blocks."""

import codecs
import lzma
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from replay.logs.sources.files import READ_ERRORS, InputFile
from replay.logs.sources.source import SpooledSource
from replay.logs.threads import map_in_threads
from replay.logs.values.arrays import ValueParseError
from simulator.errors import InputError
from simulator.events import IntArray

BLOCK_BYTES = 2**22  # also the maximum line length
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}


def build_encoding_error(label: str, encoding: str | None) -> InputError:
    hint = "Set its encoding, as in --encoding cp1252 or --encoding utf-16."
    return InputError(f"{label} is not {encoding or 'UTF-8'} text. {hint}")


@contextmanager
def _open_decompressed(file: InputFile) -> Iterator[pa.NativeFile]:
    magic = file.read_magic()
    compression = next((name for prefix, name in _COMPRESSIONS.items() if magic.startswith(prefix)), None)
    with file.open((*READ_ERRORS, lzma.LZMAError)) as stream:
        is_xz = magic.startswith(b"\xfd7zXZ")  # Arrow has no xz codec
        with lzma.open(stream) if is_xz else stream as decoded:
            yield pa.input_stream(decoded, compression)


def iter_blocks(file: InputFile, encoding: str | None) -> Iterator[bytes]:
    """Yield the content of `file` as UTF-8 blocks that end at line breaks outside quotes."""
    try:
        with _open_decompressed(file) as raw:
            encoding = encoding or ("utf-16" if raw.read(2) in (codecs.BOM_LE, codecs.BOM_BE) else None)
        with _open_decompressed(file) as raw:
            stream = pa.transcoding_input_stream(raw, encoding, "utf-8") if encoding else raw
            pending = stream.read(3).removeprefix(b"\xef\xbb\xbf")
            while chunk := stream.read(BLOCK_BYTES):
                if len(chunk) < BLOCK_BYTES:
                    pending += chunk
                elif end := _find_last_line_end(chunk, pending.count(b'"')):
                    yield b"".join((pending, memoryview(chunk)[:end]))
                    pending = chunk[end:]
                else:
                    raise InputError(f"{file.label} has a line longer than the limit of {BLOCK_BYTES // 2**20} MB.")
            if pending:
                yield pending
    except UnicodeError:
        raise build_encoding_error(file.label, encoding) from None


def _find_last_line_end(block: bytes, quote_count: int) -> int:
    newline = b"\n" if b"\n" in block else b"\r"
    end = last_end = block.rfind(newline) + 1
    if b'"' in block:
        quote_count += int(np.count_nonzero(np.frombuffer(block, np.uint8, end) == ord('"')))
    while quote_count % 2 and end:
        quote_offset = block.rfind(b'"', 0, end)
        line_start = block.rfind(newline, 0, max(quote_offset, 0)) + 1
        quote_count -= block.count(b'"', line_start, end)
        end = line_start
    return end or last_end  # after an unpaired quote, as in 5" screen, no line ends with an even count


class ParsedBlock(NamedTuple):
    table: pa.Table
    line_count: int
    row_lines: IntArray | None  # each row's line index within the block; None if every line is a row


class TextSource(SpooledSource):
    """A text file that maps row indices back to line numbers. Subclasses implement `_parse_block`."""

    def _parse_block(self, block: bytes) -> ParsedBlock:
        """Parse complete lines. The `index` of a `ValueParseError` is the line's index within `block`."""
        raise NotImplementedError

    def _load_blocks(self, blocks: Iterable[bytes], first_line: int = 1) -> None:
        """Parse `blocks` on a thread pool, and store their tables in the spool in file order."""
        self._first_rows, self._first_lines = [0], [first_line]
        self._row_lines: list[IntArray | None] = []

        def parse_and_store(block: bytes) -> tuple[ParsedBlock, int]:
            parsed = self._parse_block(block)
            return parsed, self._spool.put(parsed.table)

        try:
            for (table, line_count, row_lines), spool_index in map_in_threads(parse_and_store, blocks):
                self._spool_indices.append(spool_index)
                self.types |= dict.fromkeys(filter(None, table.column_names))
                self._first_rows.append(self._first_rows[-1] + len(table))
                self._first_lines.append(self._first_lines[-1] + line_count)
                self._row_lines.append(row_lines)
        except ValueParseError as error:
            raise InputError(f"{self.label}, line {self._first_lines[-1] + error.index:,}: {error.cause}") from None

    def format_location(self, row_index: int) -> str:
        block_index = bisect_right(self._first_rows, row_index) - 1
        offset, row_lines = row_index - self._first_rows[block_index], self._row_lines[block_index]
        if row_lines is not None:
            offset = int(row_lines[offset])
        return f"line {self._first_lines[block_index] + offset:,}"
