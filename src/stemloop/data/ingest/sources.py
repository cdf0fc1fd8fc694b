"""Finding the input files, and reading their records."""

import io
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from stemloop.errors import InputError
from stemloop.formats import json_stream, otlp
from stemloop.formats.json_stream import Batch, Record
from stemloop.formats.readers import read_batches

log = logging.getLogger("stemloop")

SUFFIXES = {".json", ".jsonl", ".ndjson", ".log", ".csv", ".tsv", ".parquet"}
SUFFIXES |= {".pb", ".binpb", ".bin", ".otlp", ".protobuf", ".proto"}
SET_ASIDE_SUFFIX = ".set-aside.jsonl"


def list_files(sources: Sequence[str], out: Path) -> list[str]:
    """List each file once. A folder gives the files below it that may hold traces, by name."""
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
    # Log rotation adds suffixes, as in traces.jsonl.1.gz.
    known = [f for f in files if not SUFFIXES.isdisjoint(map(str.lower, f.suffixes))]
    if not known:
        raise InputError(f"{folder} holds no JSON, JSONL, protobuf, CSV or Parquet file")
    if others := sorted(set(files) - set(known)):
        log.warning("%s: skipped %d other files, such as %s", folder, len(others), others[0].name)
    return known


def read_source(source: str) -> Iterator[Batch]:
    """Stream a file's records. A truncated gzip file gives what it has, then an error record."""
    has_records = False
    try:
        for batch in read_batches(source, parse=_protobuf_or_json):
            has_records = True
            yield batch
    except InputError as error:
        if not (has_records and isinstance(error.__cause__, json_stream.GZIP_DAMAGE)):
            raise
        log.warning("set aside, from where it breaks off: %s", error)
        yield [Record(json_stream.source_name(source), error=str(error))]


def _protobuf_or_json(file: io.BufferedReader, name: str, limit: int | None) -> Iterator[Batch]:
    with json_stream.translate_read_errors(name):
        if otlp.is_protobuf(file.peek(1024)):
            yield from ([export] for export in otlp.read_protobuf_records(file, name))
        else:
            yield from json_stream.read_json_batches(file, name, limit)
