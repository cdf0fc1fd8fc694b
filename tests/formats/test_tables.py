import csv
import io
import random

import pytest

from stemloop.formats.readers import read_batches

GOOD = [{"prompt": f"q{n}", "answer": f"a{n}", "topic": "t"} for n in range(20)]
QUOTED = [row | {"prompt": f'Say "{n}", then\nstop, now, please'} for n, row in enumerate(GOOD)]
BAD_ROWS = {
    "extra cells": (b"q, and more,a,t", "4 cells under 3"),
    "bad byte": (b"caf\xe9,a,t", "not UTF-8"),
    "stray quote": (b'"He said "hi" twice",a,t', "not valid CSV"),
    "one stray quote": (b'"A 5" pipe",a,t', "not valid CSV"),
    "unclosed quote": (b'"q,a,t', "not valid CSV"),
    "unclosed last cell": (b'q,a,"t', "not valid CSV"),
    "bad JSON cell": (b'"[{"role":"user","content":"hi"}]",a,t', "not valid CSV"),
    "stray quote on a later line": (b'"one\nsay "hi" now\nthree",a,t', "takes up 3 lines"),
    "stray quote at a line's end": (b'"say "hi"\nagain",a,t', "takes up 2 lines"),
    "unopened first cell": (b'one\ntwo",a,t', "takes up 2 lines"),
    "unopened last cell": (b'q,a,one\ntwo"', "takes up 2 lines"),
    "unclosed over lines": (b'q,a,"one\ntwo\n\nthree, four', "takes up 4 lines"),
}


def written(rows):
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(row.values() for row in rows)
    return text.getvalue().encode()


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "t.csv").write_bytes(b"prompt,answer,topic\n" + content)
        found = [row for batch in read_batches(str(tmp_path / "t.csv")) for row in batch]
        return [r.value for r in found if not r.error], [r for r in found if r.error]

    return read


@pytest.mark.parametrize("rows", [GOOD, QUOTED], ids=["plain", "quoted"])
@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_costs_only_itself(read, name, rows):
    line, cause = BAD_ROWS[name]
    for at in (0, 7, 20):
        kept, (bad,) = read(written(rows[:at]) + line + b"\n" + written(rows[at:]))
        assert kept == rows
        assert cause in bad.error and bad.text.strip() == line.decode(errors="replace")
        assert bad.where.endswith(f"line {len(written(rows[:at]).splitlines()) + 2}")


def test_several_bad_rows_cost_only_themselves(read):
    # An unclosed quote and a later unopened one would make one valid cell.
    lines = [line for name, (line, _) in BAD_ROWS.items() if "unopened" not in name]
    for seed in range(30):
        random.Random(seed).shuffle(lines)
        kept, bad = read(b"".join(line + b"\n" + written(GOOD) for line in lines))
        assert kept == GOOD * len(lines) and len(bad) == len(lines)


def test_an_inch_mark_in_a_plain_cell_is_text(read):
    kept, bad = read(b'q,a,t\na pipe of 5",a 2" nail,t\n')
    assert not bad and list(kept[1].values()) == ['a pipe of 5"', 'a 2" nail', "t"]
    kept, bad = read(b'q,a\nlength?,5"\nq,a\n')
    assert not bad and [row["answer"] for row in kept] == ["a", '5"', "a"]


def test_lines_that_may_or_may_not_be_rows_are_each_counted(read):
    kept, bad = read(b'"say "hi" and\nb,c,d\ne,f,g\nbye",a,t\n' + written(GOOD))
    assert kept == GOOD and [record.where[-6:] for record in bad] == ["line 2", "line 3", "line 4"]
    assert "may be part of line 2" in bad[1].error
    for tail in (b"two,a,t\n", b'two,"a, b",t\n'):
        kept, bad = read(b'"one\n' + tail + written(GOOD))
        assert kept == GOOD and len(bad) == 2
