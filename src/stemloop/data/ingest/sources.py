"""The files that sources name, and the records in each."""

import io
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from stemloop.errors import InputError
from stemloop.formats import json_stream as stream
from stemloop.formats import otlp
from stemloop.formats.json_stream import Batch, Record
from stemloop.formats.readers import read_batches

log = logging.getLogger("stemloop")

SUFFIXES = {".json", ".jsonl", ".ndjson", ".log", ".csv", ".tsv", ".parquet"}
SUFFIXES |= {".pb", ".binpb", ".bin", ".otlp", ".protobuf", ".proto"}
SET_ASIDE_SUFFIX = ".set-aside.jsonl"


def list_files(sources: Sequence[str], out: Path) -> list[str]:
    """Each file once. A folder gives those below it that may hold traces, in order of name."""
    found: dict[Path | str, str] = {}
    for source in sources:
        path = Path(source).expanduser()
        if source == "-":
            found[source] = source
        elif "://" in source:
            raise InputError(f"{source}: name a file, mlflow:EXPERIMENT or appinsights:WORKSPACE")
        elif path.is_dir():
            for file in _files_in(path, out):
                found.setdefault(file.resolve(), str(file))
        elif not os.access(path, os.R_OK):
            cause = "permission denied" if path.exists() else "there is no such file or folder"
            raise InputError(f"can't read {source}: {cause}")
        elif out.exists() and path.samefile(out):
            raise InputError(f"--out would overwrite the source {source}; choose another file")
        else:
            found.setdefault(path.resolve(), source)
    return list(found.values())


def _files_in(folder: Path, out: Path) -> list[Path]:
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and file.resolve() != out.resolve()
        and not file.name.endswith(SET_ASIDE_SUFFIX)
        if not any(name.startswith(".") for name in file.relative_to(folder).parts)
    ]
    # Rotation adds to a name: traces.jsonl.1.gz.
    known = [f for f in files if not SUFFIXES.isdisjoint(map(str.lower, f.suffixes))]
    if not known:
        raise InputError(f"{folder} holds no JSON, JSONL, protobuf, CSV or Parquet file")
    if others := sorted(set(files) - set(known)):
        log.warning(
            "%s: passed over %d other files, such as %s", folder, len(others), others[0].name
        )
    return known


def read_source(source: str) -> Iterator[Batch]:
    """A gzip file that breaks off gives what it has, and then a record of the break."""
    has_records = False
    try:
        for batch in read_batches(source, parse=_protobuf_or_json):
            has_records = True
            yield batch
    except InputError as error:
        if not (has_records and isinstance(error.__cause__, stream.GZIP_DAMAGE)):
            raise
        log.warning("set aside, from where it breaks off: %s", error)
        yield [Record(stream.source_name(source), error=str(error))]


def _protobuf_or_json(file: io.BufferedReader, name: str, limit: int | None) -> Iterator[Batch]:
    with stream.translate_read_errors(name):
        if otlp.is_protobuf(file.peek(1024)):
            yield from ([export] for export in otlp.read_protobuf_records(file, name))
        else:
            yield from stream.read_json_batches(file, name, limit)
