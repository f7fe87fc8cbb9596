"""Delimited text (CSV, TSV and similar). Fields are read as strings and converted strictly."""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv
from numpy.typing import NDArray

from replay.logs.columns.formats import FORMATS, normalize_name, strip_separators
from replay.logs.sources.source import Spool, normalize_column_names, truncate_text
from replay.logs.sources.text import ParsedBlock, TextSource, build_encoding_error
from replay.logs.values.arrays import (
    ValueParseError,
    combine_chunks,
    downcast_integers,
    get_valid_mask,
    to_arrow,
    to_numpy,
    to_string_array,
    view_strings,
)
from replay.logs.values.hashing import encode_text
from replay.logs.values.scalars import match_regex, to_trimmed_strings
from simulator.errors import InputError
from simulator.events import BoolArray, IntArray
from simulator.kernel import kernel

_MAX_PREAMBLE_LINES = 50
# The thousands separators that are valid with each decimal mark.
_GROUPING_PATTERNS = {".": r"[,' \x{a0}\x{202f}]", ",": r"[.' \x{a0}\x{202f}]"}


@dataclass(frozen=True)
class Header:
    names: list[str]  # not normalized
    delimiter: str
    line_count: int = 0  # lines before the first data row
    byte_count: int = 0  # the total length of those lines
    allows_quotes: bool = True


def find_header(block: bytes, role_names: Collection[str]) -> Header:
    """Return the first line that names the most roles, or the built-in header of a known headerless format."""
    header, best_score = Header([], ","), (-1, -1)
    for index, line in enumerate(islice(re.finditer(rb"([^\r\n]*)(\r\n|\r|\n|$)", block), _MAX_PREAMBLE_LINES)):
        text = line[1].decode()
        for log_format in FORMATS:
            if log_format.first_line_pattern and not index and re.fullmatch(log_format.first_line_pattern, text):
                return Header(list(log_format.header[: text.count("\t") + 1]), "\t", allows_quotes=False)
        for delimiter in ",\t;|":
            try:
                names = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:  # a field exceeds the size limit, so this line is not a header
                continue
            role_count = len({strip_separators(normalize_name(name)) for name in names}.intersection(role_names))
            word_count = sum(bool(re.match(r"\s*[^\W\d]", name)) for name in names)
            if (score := (role_count, role_count or word_count)) > best_score:
                header, best_score = Header(names, delimiter, index + 1, line.end()), score
        if best_score[0] >= 3:
            break
    return header


class DelimitedSource(TextSource):
    def __init__(
        self, label: str, blocks: Iterator[bytes], spool: Spool, role_names: Collection[str], decimal: str | None
    ) -> None:
        super().__init__(label, spool)
        self._decimal = decimal
        self._comma_columns: set[str] = set()
        self._decimal_marks: dict[str, str | None] = {}
        first_block = next(blocks)
        if b"\0" in first_block[:8]:
            raise build_encoding_error(label, None)
        self._header = find_header(first_block, role_names)
        self._names = normalize_column_names(self.label, self._header.names)
        self.types = dict.fromkeys(filter(None, self._names))
        # Without a role column, the layout's error names the missing column, which is more useful than a parse error.
        if any(strip_separators(name) in role_names for name in self.types):
            data_blocks = filter(None, chain([first_block[self._header.byte_count :]], blocks))
            self._load_blocks(data_blocks, first_line=self._header.line_count + 1)

    def _parse_block(self, block: bytes) -> ParsedBlock:
        if not block.isascii():
            block.decode()  # raises UnicodeError unless the block is valid UTF-8
        has_quotes = self._header.allows_quotes and b'"' in block
        arrays = None if has_quotes else split_unquoted(block, self._header.delimiter, len(self._names))
        arrays = arrays or list(map(combine_chunks, self._split_with_arrow(block).columns))
        line_count, row_lines = len(arrays[0]), None
        if has_quotes:
            self._validate_quotes(block, arrays)
        if (blank_mask := self._find_blank_rows(arrays)).any():
            row_lines = np.flatnonzero(~blank_mask)
            arrays = [array.take(to_arrow(row_lines)) for array in arrays]
        columns = {name: _compact_column(array) for name, array in zip(self._names, arrays, strict=True) if name}
        if has_quotes or self._header.delimiter != ",":
            for name, column in columns.items():
                if pa.types.is_string(column.type) and ord(",") in view_strings(column)[1]:
                    self._comma_columns.add(name)
        return ParsedBlock(pa.Table.from_arrays(list(columns.values()), list(columns)), line_count, row_lines)

    def _split_with_arrow(self, block: bytes, is_retry: bool = False) -> pa.Table:
        """Return one row of strings for each line. Empty lines are included so that line numbers stay correct."""
        names, delimiter = [str(index) for index in range(len(self._names))], self._header.delimiter
        quote_char, types = self._header.allows_quotes and '"', dict.fromkeys(names, pa.string())
        try:
            return pacsv.read_csv(
                pa.BufferReader(block),
                pacsv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
                pacsv.ParseOptions(delimiter=delimiter, quote_char=quote_char, ignore_empty_lines=False),
                pacsv.ConvertOptions(check_utf8=False, column_types=types, null_values=[""], strings_can_be_null=True),
            )
        except pa.ArrowInvalid as error:
            mismatch = re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", str(error))
            if not mismatch:
                raise InputError(f"Cannot read {self.label}: {error}") from None
        if not is_retry:  # retry without whitespace-only lines, and without spaces before opening quotes
            escaped = re.escape(delimiter.encode())
            block = re.sub(rb"(?m)^(?:[ \t\x1a]|%b)+(?=\r?$)" % escaped, b"", block)
            return self._split_with_arrow(re.sub(rb'(%b) +"' % escaped, rb'\1"', block) or b"\n", is_retry=True)
        raise ValueParseError(
            int(mismatch[1]) - 1,
            f"{truncate_text(mismatch[4])!r} has {mismatch[3]} fields, but the header has {mismatch[2]}. "
            f"Quote values that contain {delimiter!r}, and check that the file is not truncated.",
        )

    def _validate_quotes(self, block: bytes, arrays: list[pa.Array]) -> None:
        """Raise if an unclosed quote makes one field span the following rows. Arrow does not report this."""
        escaped = re.escape(self._header.delimiter)
        row_pattern = rf"[\r\n](?:[^\r\n{escaped}]*{escaped}){{{min(len(self._names) - 1, 1000)}}}"
        for column in arrays:
            may_have_newline = (view_strings(column)[1] <= ord("\r")).any()
            if may_have_newline and (suspect_mask := match_regex(column, row_pattern) & get_valid_mask(column)).any():
                try:  # a multi-line value is valid if the block passes strict parsing
                    deque(csv.reader(io.StringIO(block.decode(), ""), delimiter=self._header.delimiter, strict=True), 0)
                    return
                except csv.Error:
                    cause = 'a quote (") is not closed, so the value extends over the following lines.'
                    raise ValueParseError(suspect_mask.argmax(), cause) from None

    def _find_blank_rows(self, arrays: list[pa.Array]) -> BoolArray:
        """Return a mask of the empty rows, and of the repeated headers in concatenated files."""
        blank_mask, header_mask = np.ones(len(arrays[0]), np.bool_), np.ones(len(arrays[0]), np.bool_)
        columns = [(name.strip(), array) for name, array in zip(self._header.names, arrays, strict=True)]
        for name, array in sorted(columns, key=lambda column: pa.types.is_string(column[1].type)):
            if pa.types.is_string(array.type):
                text = pc.utf8_trim(array, ' \t"\ufeff')
                blank_mask &= to_numpy(pc.binary_length(text), 0) == 0
                header_mask &= to_numpy(pc.equal(text, to_string_array([name])[0]), not name)
            else:
                blank_mask &= ~get_valid_mask(array)
                header_mask &= ~get_valid_mask(array) & (not name)
            if not (blank_mask.any() or header_mask.any()):
                break
        return blank_mask | header_mask

    def iter_tables(self, names: list[str]) -> Iterator[pa.Table]:
        comma_columns = self._comma_columns.intersection(names)
        for name in comma_columns.difference(self._decimal_marks):
            self._decimal_marks[name] = None if name in self.verbatim_columns else self._infer_decimal_mark(name)
        for table in super().iter_tables(names):
            for name in comma_columns:
                if (mark := self._decimal_marks[name]) and pa.types.is_string(table[name].type):
                    numbers = pc.replace_substring_regex(table[name], _GROUPING_PATTERNS[mark], "")
                    numbers = pc.replace_substring(numbers, mark, ".")
                    table = table.set_column(table.column_names.index(name), name, numbers)
            yield table

    def _infer_decimal_mark(self, name: str) -> str | None:
        """Return the decimal mark under which every value of column `name` is a number, or None if there is none."""
        marks, examples = set(_GROUPING_PATTERNS), list[str]()
        for table in super().iter_tables([name]):
            if pa.types.is_string(table[name].type):
                text = to_trimmed_strings(combine_chunks(table[name]))
                marks = {mark for mark in marks if match_regex(text, _build_number_pattern(mark)).all()}
                if not marks:
                    return None
                examples = examples or text.filter(pc.match_substring(text, ","))[:1].to_pylist()
        if self._decimal or (len(marks) > 1 and self._header.delimiter == ";"):
            marks &= {self._decimal or ","}
        if len(marks) > 1:
            raise InputError(
                f"{self.label}, column {name}: in {''.join(examples)!r} the comma may mark decimals or thousands. "
                f"Use --decimal , or --decimal . (or --lists {name} if it separates list items)."
            )
        return next(iter(marks), None)


def _compact_column(column: pa.Array) -> pa.Array:
    """Convert a string column that contains only integers, so that it is parsed once and uses less memory.

    Tokens such as NA become null only alongside integers. Otherwise they are kept, since they may be categories.
    """
    if pa.types.is_string(column.type):
        codes, valid_mask = encode_text(column, integers_only=True)
        if len(codes) == len(column) and (valid_mask.any() or column.null_count == len(column)):
            return to_arrow(downcast_integers(codes * valid_mask), valid_mask)
    return column


def _build_number_pattern(mark: str) -> str:
    """Return a regex for numbers with the decimal mark `mark`, such as 0,5 and 1.234,5 or 1,234.5."""
    return rf"^[-+]?((0|[1-9]\d*|[1-9]\d?\d?({_GROUPING_PATTERNS[mark]}\d{{3}})+)([{mark}]\d+)?([eE][-+]?\d+)?|inf)$"


def split_unquoted(block: bytes, delimiter: str, column_count: int) -> list[pa.Array] | None:
    """Split `block` into integer or string columns. Return None unless every line has `column_count` fields.

    This is the fast path for blocks without quotes. Arrow copies each field twice before it can be converted.
    """
    data = np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)
    row_count = int(np.count_nonzero(data == ord("\n")))
    if row_count * column_count > len(data):
        return None
    # Arrow's memory pool reuses pages between blocks. Faulting in new pages would cost as much as the parsing.
    ends = np.ndarray((column_count + 1, row_count), np.int32, pa.allocate_buffer(4 * (column_count + 1) * row_count))
    integers = np.ndarray((column_count, row_count), np.int64, pa.allocate_buffer(8 * column_count * row_count))
    is_text = np.zeros(column_count, np.bool_)
    if not _scan_fields(data, ord(delimiter), ends, integers, is_text):
        return None
    return [
        _slice_strings(data, ends[i] + 1, ends[i + 1]) if is_text[i] else to_arrow(downcast_integers(codes), codes >= 0)
        for i, codes in enumerate(integers)
    ]


def _slice_strings(data: NDArray[np.uint8], starts: NDArray[np.int32], stops: NDArray[np.int32]) -> pa.Array:
    offsets = np.stack([starts, stops], axis=1)
    with_gaps = pa.Array.from_buffers(pa.string(), offsets.size - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    return with_gaps.take(to_arrow(np.arange(0, offsets.size, 2, dtype=np.int32), stops > starts))


@kernel
def _scan_fields(
    data: NDArray[np.uint8], delimiter: int, ends: NDArray[np.int32], integers: IntArray, is_text: BoolArray
) -> bool:
    """Fill `ends` with each field's end offset, and `integers` with its value (-1 if empty). Return success.

    `ends[0]` is the offset before each line. `is_text` is set for each column that has a non-integer field.
    """
    offset, one, last_column = np.uint64(0), np.uint64(1), len(is_text) - 1
    for row in range(integers.shape[1]):
        ends[0, row] = np.int64(offset) - 1
        for column in range(last_column + 1):
            start, number = offset, 0
            if not is_text[column]:
                while 48 <= data[offset] <= 57:
                    number = number * 10 + (data[offset] - 48)
                    offset += one
            digit_count = offset - start
            if data[offset] != delimiter:
                while data[offset] != delimiter and data[offset] != 10 and data[offset] != 13:
                    offset += one
                if (data[offset] == delimiter) == (column == last_column):
                    return False
            elif column == last_column:
                return False
            if (offset - start != digit_count) | (digit_count > 18) | ((digit_count > 1) & (data[start] == 48)):
                is_text[column] = True
            integers[column, row] = number if digit_count else -1
            ends[column + 1, row] = offset
            offset += one
        offset += np.uint64(data[offset - one] == 13)
        if data[offset - one] != 10:
            return False
    return True
