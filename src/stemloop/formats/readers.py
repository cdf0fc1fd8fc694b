"""Reading users' data files (JSON, JSONL, CSV, Parquet, Hub) into rows that know their origin."""

import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from stemloop.chat.json_text import is_deeper
from stemloop.errors import InputError, first_line, require, unknown
from stemloop.formats import json_stream
from stemloop.formats.csv_table import CsvTable
from stemloop.formats.fields import normalize_name
from stemloop.formats.json_stream import (
    Batch,
    Record,
    batch_records,
    open_bytes,
    open_text,
    source_name,
    translate_read_errors,
)
from stemloop.records import Json

MAX_FILE_BYTES = 2**30
MAX_DEPTH = 64
TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
UNSUPPORTED = {".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".pt", ".npy", ".arrow", ".feather"}
UNSUPPORTED |= {".zip", ".tar", ".tgz", ".zst", ".bz2", ".xz", ".sqlite", ".db", ".py"}

Parser = Callable[[io.BufferedReader, str, int | None], Iterator[Batch]]
MEASURED_BATCH_ROWS = 32


@dataclass(frozen=True)
class Row:
    """One row of a user's file. `where` names the file and line, for error messages."""

    number: int  # from 0, not counting blank rows
    where: str
    fields: Json
    delimiter: str | None = None  # set if it is from a CSV file

    def get(self, *names: str) -> Any:
        """The value of the first of these fields that has one, whatever the case of its name."""
        for name in names:
            for key, value in self.fields.items():
                if (key == name or normalize_name(key) == name) and value not in (None, ""):
                    return value
        return None

    def has(self, name: str) -> bool:
        return name in map(normalize_name, self.fields)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Turn a ValueError into an InputError that names this row."""
        try:
            yield
        except ValueError as error:
            raise InputError(f"{self.where}: {error}") from error


def read_rows(source: str) -> list[Row]:
    """Read all the rows of a source. Any broken record is an error."""
    if source == "-":
        raise InputError("this command can't read standard input; name a file")
    rows: list[Row] = []
    for record in chain.from_iterable(read_batches(source, limit=MAX_FILE_BYTES)):
        where, fields = record.where, record.value
        if record.error:
            raise InputError(f"{where}: {record.error}")
        if not isinstance(fields, dict):
            raise InputError(f"{where}: a row must be an object, not {type(fields).__name__}")
        if is_deeper(fields, MAX_DEPTH):
            raise InputError(f"{where}: nested more than {MAX_DEPTH} levels deep")
        # {"reply": ""} is an empty reply, but a row of empty cells is a blank row.
        if list(fields.values()) == [""] or any(v not in (None, "") for v in fields.values()):
            rows.append(Row(len(rows), where, fields, record.delimiter))
    if not rows:
        raise InputError(f"{source} has no rows")
    return rows


def read_batches(
    source: str, *, limit: int | None = None, parse: Parser = json_stream.read_json_batches
) -> Iterator[Batch]:
    """Stream the records of a file, an hf: data set or "-". A broken one carries its error.

    JSONL is parsed only when a batch is iterated, so workers can share that cost. `parse` reads any
    file that is not a table. `limit` caps such a file's bytes, in place of the cap on one record.
    """
    path, name = Path(source).expanduser(), source_name(source)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if source.startswith("hf:"):
        yield from batch_records(_hub_records(source))
    elif path.is_dir():
        raise InputError(f"{name} is a folder; name a file, or hf:{name} for a data set")
    elif suffix in UNSUPPORTED:
        raise InputError(f"{name}: can't read {suffix} files; use JSONL, JSON, CSV or Parquet")
    elif suffix == ".parquet":
        yield from batch_records(_parquet_records(name, path, MAX_FILE_BYTES))
    elif suffix in (".csv", ".tsv") or (suffix == ".txt" and _is_tab_separated(path)):
        yield from batch_records(CsvTable(name, _decode_file(path, MAX_FILE_BYTES)))
    else:
        with _open_limited(path, limit) if limit else open_bytes(source) as file:
            yield from parse(file, name, limit)


def _is_tab_separated(path: Path) -> bool:
    """Excel saves "Unicode text" as .txt, but a .txt file may also be JSONL or a log."""
    if not path.is_file():
        return False
    with translate_read_errors(str(path)), open_bytes(str(path)) as file, open_text(file) as text:
        head = text.read(2**16)
    return bool(re.match(r"[^\s{\[][^\n]*\t|\t\w", head)) and not re.search(r'\n\{"\w.*\}\n', head)


@contextmanager
def _open_limited(path: Path, limit: int) -> Iterator[io.BufferedReader]:
    """Refuse an oversized file before loading any of it. A pipe is checked as it is read."""
    with translate_read_errors(str(path)):
        if path.is_file():
            with open_bytes(str(path), limit) as file:
                while file.read(2**20):
                    pass
        with open_bytes(str(path), limit) as file:
            yield file


def _decode_file(path: Path, limit: int) -> str:
    with _open_limited(path, limit) as file, open_text(file) as text:
        return text.read()


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    if bad := json_stream.BAD_BYTE.search(text := _decode_file(path, limit)):
        line = text.count("\n", 0, bad.start()) + 1
        raise InputError(f"{path}, line {line}: {json_stream.NOT_UTF8}")
    return text


def _parquet_records(source: str, path: Path, limit: int) -> Iterator[Record]:
    """`limit` caps the bytes of the file, and of the uncompressed table."""
    with _open_limited(path, limit) as file:
        content = file.read()
    parquet = require("pyarrow.parquet", "data", "reading Parquet")
    try:
        if _exceeds_limit(parquet.ParquetFile(io.BytesIO(content)), limit):
            raise InputError(f"{source} holds more than {limit // 2**20} MB, the limit; split it")
        table = parquet.read_table(io.BytesIO(content))
        rows = table.to_pylist()
    except (OSError, ValueError) as error:
        raise InputError(f"{source} is not valid Parquet: {first_line(error)}") from error
    return _to_records(source, rows, table.schema)


def _exceeds_limit(file: Any, limit: int) -> bool:
    """The file's footer counts a repeated value only once, so the rows are measured too."""
    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    if sum(group.total_byte_size for group in groups) > limit:
        return True
    sizes = (batch.nbytes for batch in file.iter_batches(MEASURED_BATCH_ROWS, use_threads=False))
    return any(total > limit for total in accumulate(sizes))


def _hub_records(source: str) -> Iterator[Record]:
    """Read a Hub data set. `source` is hf:NAME[,config=C][,split=S][,limit=N]."""
    datasets = require("datasets", "data", "reading hf: data sets")
    name, *pairs = source.removeprefix("hf:").split(",")
    options = {key.strip(): value.strip() for key, _, value in (p.partition("=") for p in pairs)}
    for key in options.keys() - {"config", "split", "limit"}:
        raise InputError(f"{source}: {unknown('option', key, ['config', 'split', 'limit'])}")
    if not options.get("limit", "1").isdecimal():
        raise InputError(f"{source}: limit must be a whole number")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    require("huggingface_hub.constants", "data", source).HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]
    try:
        # With a limit, stream the data set, to avoid downloading all of it.
        config, split = options.get("config"), options.get("split", "train")
        table = datasets.load_dataset(name, config, split=split, streaming="limit" in options)
        rows = list(table.take(int(options["limit"])) if "limit" in options else table)
    except Exception as error:  # datasets raises many kinds, with no common base
        raise InputError(f"can't load {source}: {first_line(error)}") from error
    return _to_records(source, rows, table.features.arrow_schema if table.features else ())


def _to_records(source: str, rows: list[Any], schema: Any) -> Iterator[Record]:
    types = {field.name: field.type for field in schema}
    for number, row in enumerate(rows, 1):
        fields = {key: _unpad(value, types.get(key)) for key, value in row.items()}
        yield Record(f"{source}, row {number}", fields)


def _unpad(value: Any, kind: Any) -> Any:
    """Remove the nulls that Arrow adds to give every struct in a column the same keys."""
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {k: _unpad(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_unpad(item, kind.value_type) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
