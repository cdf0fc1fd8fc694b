import gzip
import json
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import parquet

import stemloop as sl
from stemloop.formats import json_stream as stream
from stemloop.formats import readers as rows
from stemloop.formats.yaml_config import read_yaml


def bomb(path, start=b""):
    """2 GB, as gzip members one after another."""
    path.write_bytes(gzip.compress(start) + gzip.compress(b"a" * 2**24) * 128)
    return str(path)


def peak_of_refusal(read, message):
    tracemalloc.start()
    try:
        with pytest.raises(sl.InputError, match=message):
            read()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz", "a.parquet", "a.json"])
def test_every_reader_refuses_a_gzip_bomb_early(tmp_path, name):
    file = bomb(tmp_path / name, b'{"prompt": "')
    for read in (
        lambda: rows.read_rows(file),
        lambda: list(stream.read_json_records(file)),
        lambda: read_yaml(file),
        lambda: sl.curate(file, out=tmp_path / "curated"),
        lambda: sl.ingest(file, out=tmp_path / "traces.jsonl"),
    ):
        assert peak_of_refusal(read, "the limit") < 2**27


def test_a_log_that_repeats_its_prompt_is_no_bomb(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "ALWAYS_UNPACKED", 0)
    system = " ".join(f"Rule {n}: look the order up." for n in range(500))
    lines = (json.dumps({"id": n, "system": system, "prompt": "Hi"}) for n in range(500))
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert len(rows.read_rows(str(tmp_path / "log.jsonl.gz"))) == 500


def test_a_file_past_the_limit_is_never_held_whole(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"a" * 2**24))
    assert peak_of_refusal(lambda: rows.read_text(tmp_path / "a.gz", 15 * 2**20), "15 MB") < 2**23


def test_parquet_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_FILE_BYTES", 2**20)
    parquet.write_table(pa.table({"prompt": ["a" * 2**12] * 2**9}), tmp_path / "a.parquet")
    assert (tmp_path / "a.parquet").stat().st_size < 2**15
    with pytest.raises(sl.InputError, match="more than 1 MB"):
        rows.read_rows(str(tmp_path / "a.parquet"))
