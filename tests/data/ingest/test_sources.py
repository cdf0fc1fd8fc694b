import gzip
import json

import pytest

from stemloop.errors import InputError

TABLE = b"prompt,completion\n" + b"".join(b"Question %d?,Answer.\n" % n for n in range(1000))


def test_one_bad_row_of_a_table_is_set_aside_alone(ingest, tmp_path):
    (tmp_path / "log.csv").write_bytes(TABLE.replace(b"Question 500", b'"Question 500'))
    found = ingest(tmp_path / "log.csv")
    assert len(found.rows) == 999 and found.summary["set_aside"] == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("old.csv", TABLE.replace(b"completion", b"r\xe9ponse"), "line 1: not UTF-8"),
        ("cut.csv.gz", gzip.compress(TABLE)[:-20], "can't read"),
        ("fake.parquet", b"hello", "not valid Parquet"),
    ],
    ids=range(3),
)
def test_a_file_that_gives_nothing_is_refused_not_counted_as_one_record(
    ingest, tmp_path, name, content, cause
):
    (tmp_path / "good.csv").write_bytes(TABLE)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        ingest(tmp_path / "good.csv", tmp_path / name)


def test_a_gzipped_log_that_breaks_off_gives_every_whole_line(ingest, tmp_path, caplog):
    lines = (json.dumps({"prompt": f"Question {n}?", "completion": "Answer."}) for n in range(9))
    packed = gzip.compress("\n".join(lines).encode(), compresslevel=0)
    (tmp_path / "log.jsonl.gz").write_bytes(packed[:-20])
    found = ingest(tmp_path / "log.jsonl.gz")
    assert len(found.rows) == 8 and found.summary["set_aside"] == 2
    assert "from where it breaks off" in caplog.text
