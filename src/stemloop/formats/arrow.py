"""Reading rows from Parquet files and Hugging Face Hub data sets."""

import io
import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from stemloop.errors import InputError, first_line, require, unknown
from stemloop.formats.json_stream import Record

MEASURED_BATCH_ROWS = 32


def parquet_rows(source: str, content: bytes, limit: int) -> Iterator[Record]:
    """Read a Parquet file's rows. `limit` caps the uncompressed table, in bytes."""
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


def hub_rows(source: str) -> Iterator[Record]:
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
