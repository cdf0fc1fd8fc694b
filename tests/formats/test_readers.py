import gzip
import json
import re
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import config as datasets_config
from support import write_jsonl

from stemloop.data.ingest.sources import read_source
from stemloop.envs.env import Env
from stemloop.envs.loading import read_tasks
from stemloop.errors import InputError
from stemloop.formats.readers import read_batches, read_rows, read_text

ROWS = [
    {"prompt": "Héllo, you; there", "answer": "1", "topic": "a"},
    {"prompt": 'Say "two"\nplease', "answer": "2", "topic": None},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer,topic\n"Héllo, you; there",1,a\n"Say ""two""\nplease",2,\n'
SEMI = 'Prompt; ANSWER ;Topic\n"Héllo, you; there";1;a\n"Say ""two""\nplease";2;\n'
TABS = 'prompt\tanswer\ttopic\nHéllo, you; there\t1\ta\n"Say ""two""\nplease"\t2\n'
SAVED = {
    "plain.jsonl": JSONL.encode(),
    "windows.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n")).encode(),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "pandas.jsonl": JSONL.replace("null", "NaN").encode(),
    "packed.JSONL.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL.encode(),
    "list.json": json.dumps(ROWS, indent=1).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "utf-32.jsonl": JSONL.encode("utf-32"),
    "no-mark.jsonl": JSONL.encode("utf-16-le"),
    "mac.jsonl": JSONL.replace("\n", "\r").encode(),
    "rotated.jsonl.1": JSONL.encode(),
    "pages.jsonl": "\n".join(json.dumps({"page": 1, "rows": [row]}) for row in ROWS).encode(),
    "joined.json": "\n".join(json.dumps([row], indent=1) for row in ROWS).encode(),
    "arrays.jsonl": "\n".join(json.dumps([row]) for row in ROWS).encode(),
    "plain.csv": CSV.encode(),
    "excel.csv": ("\ufeff" + SEMI + ";;\n").replace("\n", "\r\n").encode(),
    "declared.csv": ("sep=;\n" + SEMI).encode(),
    "titled.csv": ("My tasks, final\nexported today\n\n" + SEMI).encode(),
    "padded-title.csv": ("My tasks,,\n,,\n" + CSV).encode(),
    "indexed.csv": ("," + CSV.replace('\n"H', '\n0,"H').replace('\n"S', '\n1,"S')).encode(),
    "trailing.csv": CSV.replace(",a\n", ",a,\n").replace(",2,\n", ",2,,\n").encode(),
    "unicode.txt": TABS.replace("\n", "\r\n").encode("utf-16"),
    "lines.txt": JSONL.replace(": ", ":\t").encode(),
    "frame.json": pd.DataFrame(ROWS, index=[10, 2]).to_json().encode(),
    "tabs.tsv": TABS.encode(),
    "packed.csv.gz": gzip.compress(CSV.encode()),
}


def fields(source):
    return [row.fields for row in read_rows(str(source))]


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert fields(tmp_path / name) == ROWS
    assert [r.value for batch in read_batches(str(tmp_path / name)) for r in batch] == ROWS
    assert [record.value for batch in read_source(str(tmp_path / name)) for record in batch] == ROWS
    assert [row.number for row in read_rows(str(tmp_path / name))] == [0, 1]


@pytest.mark.parametrize("name", [name for name in SAVED if name.endswith((".csv", ".tsv"))])
def test_a_table_with_headings_of_its_own(tmp_path, name):
    (tmp_path / name).write_bytes(re.sub(b"[Pp]rompt", b"ticket", SAVED[name]))
    assert [row["ticket"] for row in fields(tmp_path / name)] == [row["prompt"] for row in ROWS]


@pytest.mark.parametrize("bad", range(4))
@pytest.mark.parametrize("delimiter", ",;")
def test_a_row_that_is_too_wide_is_not_the_header(tmp_path, bad, delimiter):
    rows = [[f"ticket {n}", "low", *["then high"] * (n == bad)] for n in range(4)]
    (tmp_path / "t.csv").write_text("\n".join(map(delimiter.join, [["input", "output"], *rows])))
    with pytest.raises(InputError, match=f"line {bad + 2}: 3 cells under 2 headings"):
        fields(tmp_path / "t.csv")


def test_semicolons_in_every_row_of_a_ragged_table_with_commas(tmp_path):
    (tmp_path / "t.csv").write_text("input,output,note\n" + "a; b,low,new\na; b,low\n" * 3)
    assert [row["input"] for row in fields(tmp_path / "t.csv")] == ["a; b"] * 6


def test_commas_in_every_row_of_a_table_with_semicolons(tmp_path):
    (tmp_path / "t.csv").write_text("input;output\n" + "well, yes, no;low\n" * 3)
    assert fields(tmp_path / "t.csv") == [{"input": "well, yes, no", "output": "low"}] * 3


@pytest.mark.parametrize("title", ["", "My tasks\n\n"])
def test_a_table_of_one_column(tmp_path, title):
    (tmp_path / "t.csv").write_text(title + "Prompt\nfirst; second\nthird; fourth\n")
    assert fields(tmp_path / "t.csv") == [{"prompt": "first; second"}, {"prompt": "third; fourth"}]


def test_lists_as_pandas_writes_them_are_read_but_a_reply_stays_text(tmp_path):
    chat = [{"role": "user", "content": 'It\'s "late",\nagain'}]
    row = {"prompt": chat, "choices": ["it's", "b", None], "completion": "['a', 'b']"}
    pd.DataFrame([row]).to_csv(tmp_path / "t.csv")
    (read,) = fields(tmp_path / "t.csv")
    assert read | {key: json.loads(read[key]) for key in ("prompt", "choices")} == row


BAD = {
    "cut.jsonl": (b'{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not valid JSON"),
    "end.jsonl": (b'{"prompt": "a"}\n{"prompt": "b', "line 2.*not valid JSON"),
    "scalar.jsonl": (b'{"prompt": "a"}\n7\n', "line 2: a row must be an object"),
    "latin.jsonl": (b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2: not UTF-8"),
    "deep.jsonl": (b'{"a":' * 70 + b"1" + b"}" * 70, "line 1: nested more than 64"),
    "deeper.jsonl": (b"[" * 10**6, "item 1: a value is too deep"),
    "list.json": (b'[\n{"prompt": "a"},\n{"prompt" "b"}]', "item 2: .* line 3, column 11"),
    "header.csv": (b"prompt,r\xe9ponse\na,b\n", "line 1: not UTF-8"),
    "latin.csv": (b"prompt,answer\na,b\ncaf\xe9,c\n", "line 3: not UTF-8"),
    "empty.jsonl": (b"\n\n", "has no rows"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "can't read"),
    "wide.csv": (b"prompt,answer\na,1\nb,2\nc, d,3\n", "line 4: 3 cells under 2 headings"),
    "shifted.csv": (b"prompt,answer,note\na,1,\nc, d,3,\nb,2,x\n", "line 3: 4 cells under 3"),
    "numpy.csv": (b"messages\n[{'role': 'user' 'x'}]\n", "line 2: messages is not valid JSON"),
    "empty.csv": (b"", "has no rows"),
    "quote.csv": (b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: not valid CSV"),
    "twice.csv": (b"prompt,Prompt\na,b\n", "line 1: two columns"),
    "fake.parquet": (b"hello", "not valid Parquet"),
    "data.pkl": (b"", "can't read .pkl"),
    "no-prompt.jsonl": (b'{"text": "a"}', "line 1: no prompt.*this one has text"),
    "role.jsonl": (b'{"messages": [{"role": "usr", "content": "a"}]}', "did you mean 'user'"),
    "ids.jsonl": (b'{"id": 1, "prompt": "a"}\n{"id": "1", "prompt": "b"}', "line 2.*line 1"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_line_and_cause(tmp_path, name):
    content, message = BAD[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        read_tasks(Env(), str(tmp_path / name))
    assert name in str(caught.value)


@pytest.mark.parametrize(
    "rows",
    [
        [{"question": "Which is larger?", "data": [{"n": 1}, {"n": 2}]}],
        [{"ask": "Sum these", "data": [1, 2]}],
        [{"ask": "Which?", "rows": [{"n": 1}]}, {"ask": "And now?", "rows": [{"n": 2}]}],
    ],
)
def test_a_rows_own_list_is_no_wrapper(tmp_path, rows):
    assert fields(write_jsonl(tmp_path / "t.jsonl", rows)) == rows


def test_a_log_with_tabs_is_no_table(tmp_path):
    (tmp_path / "log.txt").write_text("09:00\tstarted\n" + JSONL)
    assert [r.value for batch in read_batches(str(tmp_path / "log.txt")) for r in batch] == [
        None,
        *ROWS,
    ]


def test_the_size_limit_holds_after_unpacking(tmp_path):
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b" " * 2**22))
    with pytest.raises(InputError, match="more than 1 MB"):
        read_text(tmp_path / "bomb.gz", 2**20)


def test_ids_prompts_and_info(tmp_path):
    chat = [{"role": "user", "content": [{"type": "text", "text": "b"}]}]
    rows = [
        {"prompt": "a", "orderId": 5},
        {"id": 0.5, "prompt": chat, "cluster": 7},
        {"messages": json.dumps([*chat, {"role": "assistant", "content": "the old reply"}])},
    ]
    tasks = read_tasks(Env(), write_jsonl(tmp_path / "t.jsonl", rows))
    assert [(t.id, t.cluster) for t in tasks] == [("0", None), ("0.5", "7"), ("2", None)]
    assert [t.messages for t in tasks] == [[{"role": "user", "content": text}] for text in "abb"]
    assert tasks[0].info["orderId"] == 5


UNEVEN = [
    {"tools": [{"properties": {"a": 1}}], "n": None},
    {"tools": [{"properties": {"b": 2}}], "n": 1},
]


def test_parquet_rows_do_not_gain_each_others_keys(tmp_path):
    pq.write_table(pa.Table.from_pylist(UNEVEN), tmp_path / "t.parquet")
    assert fields(tmp_path / "t.parquet") == UNEVEN


def test_json_keeps_real_nulls_and_mixed_types(tmp_path):
    rows = [*UNEVEN, {"call": {"x": None, "y": "1"}}, {"call": {"y": 1}}]
    assert fields(write_jsonl(tmp_path / "t.jsonl", rows)) == rows


def test_a_hub_data_set_with_config_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets_config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    folder.mkdir()
    pq.write_table(pa.Table.from_pylist(UNEVEN), folder / "two.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "three.parquet")
    (folder / "README.md").write_text(
        "---\nconfigs:\n"
        "- {config_name: a, data_files: [{split: train, path: three.parquet}]}\n"
        "- {config_name: b, data_files: [{split: test, path: two.parquet}]}\n---\n"
    )
    assert fields(f"hf:{folder},config=a") == ROWS
    assert fields(f"hf:{folder},config=b,split=test") == UNEVEN
    assert fields(f"hf:{folder},config=b,split=test,limit=1") == UNEVEN[:1]
    for options, message in [
        ("config=b", "test"),
        ("config=c", "'c' not found"),
        ("splt=a", "'split'"),
    ]:
        with pytest.raises(InputError, match=message):
            fields(f"hf:{folder},{options}")
    assert not datasets_config.HF_UPDATE_DOWNLOAD_COUNTS


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    (tmp_path / "t.parquet").touch()
    with pytest.raises(InputError, match=r'pip install datasets pyarrow .*\(or "\.\[data\]"'):
        fields(tmp_path / "t.parquet")
