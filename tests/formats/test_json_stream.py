import gzip
import io
import json
import pickle
import random

import pytest

from stemloop.errors import InputError
from stemloop.formats import json_stream as stream
from stemloop.formats.readers import read_batches

ROWS = [{"n": i, "text": 'é😀 "q" \\ ],{' * i, "list": [{"a": 1.5}, None]} for i in range(5)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "lines": LINES.encode(),
    "windows": ("\n" + LINES.replace("\n", "\n\n")).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
    "array": json.dumps(ROWS).encode(),
    "pretty array": json.dumps(ROWS, indent=2).encode(),
    "pretty documents": "\n".join(json.dumps(row, indent=0) for row in ROWS).encode(),
    "no newlines": LINES.replace("\n", "").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "f").write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(stream.read_json_records(str(tmp_path / "f")))

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_values_wherever_the_window_ends(read, form, monkeypatch):
    for chunk in [2**20, *random.Random(0).sample(range(1, 90), 12)]:
        monkeypatch.setattr(stream, "CHUNK", chunk)
        assert [record.value for record in read(FORMS[form])] == ROWS


def test_standard_input_is_read_and_left_open(monkeypatch):
    piped = io.TextIOWrapper(io.BytesIO(FORMS["gzip"]))
    monkeypatch.setattr("sys.stdin", piped)
    found = list(stream.read_json_records("-"))
    assert [record.value for record in found] == ROWS and not piped.closed
    assert found[1].where == "standard input, line 2"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": "cut', "not valid JSON"),
        (b'{"a": [', "not valid JSON"),
        (b"2026-01-01 INFO started", "not valid JSON"),
        (b'{"a": "caf\xe9"}', "not UTF-8"),
        (b'{"a":' * 129 + b"1" + b"}" * 129, "128 levels"),
        (b'{"a":' * 100_000 + b"1" + b"}" * 100_000, "too large"),
        (b'{"a": "' + b"x" * 9000 + b'"}', "too large"),
    ],
    ids=range(7),
)
def test_a_broken_line_costs_only_itself(read, line, cause, monkeypatch):
    monkeypatch.setattr(stream, "MAX_RECORD_CHARS", 2000)
    monkeypatch.setattr(stream, "CHUNK", 50)
    found = read(b'{"n": 1}\n' + line + b'\n{"n": 3}\n{"n": 4}')
    assert [record.value for record in found] == [{"n": 1}, None, {"n": 3}, {"n": 4}]
    assert cause in found[1].error and found[1].text[:5] == line[:5].decode()
    assert [record.where[-6:] for record in found] == [f"line {n}" for n in (1, 2, 3, 4)]


def test_a_broken_item_costs_only_itself(read):
    found = read('[{"n": 1}, {"n": oops, "s": "],\\"{"}, {"n": 3}')
    assert [record.value for record in found] == [{"n": 1}, None, {"n": 3}, None]
    assert found[1].where.endswith("item 2") and found[1].text == '{"n": oops, "s": "],\\"{"}'
    assert "cut short" in found[3].error


def test_what_loggers_write_beyond_json_is_read(read):
    deepest = '{"a":' * 128 + "1" + "}" * 128
    found = read('{"a": NaN, "b": "\\ud83d"}\n' + deepest)
    assert read('{"id": 123456789012345678901}')[0].value == {"id": 123456789012345678901}
    assert [record.value for record in found] == [{"a": None, "b": "\ufffd"}, json.loads(deepest)]
    assert [record.value for record in read("[1]\n[2]\n")] == [[1], [2]]


def test_an_unreadable_file_is_named(read, tmp_path):
    with pytest.raises(InputError, match=r"can't read .*absent"):
        list(stream.read_json_records(str(tmp_path / "absent")))
    with pytest.raises(InputError, match="can't read"):
        read(FORMS["gzip"][:-20])


def test_a_gzip_file_that_breaks_off_gives_what_it_has(tmp_path):
    packed = gzip.compress(LINES.encode(), compresslevel=0)
    (tmp_path / "f").write_bytes(packed[:-20])
    found = []
    with pytest.raises(InputError, match="can't read"):
        found.extend(record.value for record in stream.read_json_records(str(tmp_path / "f")))
    assert found == [*ROWS[:-1], None]


def batches_of(content):
    return list(stream.read_json_batches(io.BufferedReader(io.BytesIO(content)), "f"))


def test_batches_agree_with_one_pass_over_the_whole_text(monkeypatch):
    pieces = [*LINES.splitlines(), "", "INFO {started}", '{"a": "cut}', '{"a": {"b": 1}', '{"a": [']
    pieces += [json.dumps(ROWS[1], indent=2), json.dumps(ROWS, indent=0), "{", "}", '{"a": 1},']
    pieces += ['{"a": 1} {"b" 2}', '{"a": "\udce9"}', '{"data": [{"prompt": "a"}]}', ', "c": 2}']
    rng = random.Random(0)
    for _ in range(200):
        text = LINES + "\n".join(rng.choices(pieces, k=20))
        whole = list(stream._Block("f", 10**6, 1, text))
        monkeypatch.setattr(stream, "CHUNK", rng.randrange(1, 400))
        sent = pickle.loads(pickle.dumps(batches_of(text.encode(errors="surrogateescape"))))
        assert [record for batch in sent for record in batch] == whole


@pytest.mark.parametrize("form", ["lines", "windows", "utf-16", "gzip", "pretty documents"])
def test_the_parsing_is_left_to_whoever_iterates_a_batch(form, tmp_path, monkeypatch):
    pack = {"gzip": gzip.compress, "utf-16": lambda content: content.decode().encode("utf-16")}
    content = pack[form](LINES.encode() * 200) if form in pack else (FORMS[form] + b"\n") * 200
    (tmp_path / "f").write_bytes(content)
    parsed = []
    monkeypatch.setattr(stream, "CHUNK", 2**13)
    monkeypatch.setattr(stream, "loads", lambda text: parsed.append(text) or json.loads(text))
    batches = list(read_batches(str(tmp_path / "f")))
    assert len(parsed) < 5 < len(batches)
    assert [record.value for batch in batches for record in batch] == ROWS * 200
