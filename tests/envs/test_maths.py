from concurrent.futures import ThreadPoolExecutor

import pytest
from support import write_jsonl

from stemloop.config.common import EnvConfig
from stemloop.envs.base import unscored
from stemloop.envs.loading import read_tasks
from stemloop.envs.maths import Maths
from stemloop.envs.scorer import Scorer
from stemloop.errors import InputError


def grade(tmp_path, label, reply, **options):
    (task,) = read_tasks(
        Maths(), write_jsonl(tmp_path / "m.jsonl", [{"problem": "?", "answer": label}])
    )
    trace = unscored(task, {"role": "assistant", "content": reply})
    return Scorer(Maths(), EnvConfig(**options)).score([(task, trace)])[0]


@pytest.mark.parametrize(
    ("label", "reply", "reward"),
    [
        ("2+2=<<2+2=4>>4\n#### 1,072", "So \\boxed{1072}.", 1),
        ("#### 72", "48 + 24 = 72, so the answer is 72.", 1),
        ("#### 72", "It took 3 steps.\n#### 72", 1),
        ("#### 72", "\\boxed{\\$72.00}", 1),
        (0, "\\boxed{0}", 1),
        ("1\u202f250 000", "\\boxed{1250000}", 1),
        ("2,5", "\\boxed{5, 2}", 1),
        (1e-7, "\\boxed{0.0000001}", 1),
        ("Halve it: $\\boxed{\\frac{1}{2}}$.", "\\boxed{0.5}", 1),
        ("x^2+1", "\\boxed{1 + x^{2}}", 1),
        ("#### 72", "72 is tempting, but \\boxed{27}", 0),
        ("#### 72", "\\boxed{71} or \\boxed{72}", 0),
        ("#### 72", "<think>\\boxed{72}", 0),
        ("#### 72", "\\boxed{\\frac{", 0),
        ("#### 72", "", 0),
        ("#### 72", "It is 71 or 72.", 0),
        ("#### 72", "I must use \\boxed{}: \\boxed{72}", 1),
    ],
)
def test_answers(tmp_path, label, reply, reward):
    trace = grade(tmp_path, label, reply)
    assert (trace.reward, trace.passed) == (reward, bool(reward))


def test_a_right_answer_scores_off_the_main_thread(tmp_path):
    assert grade(tmp_path, "4", "\\boxed{4}", reward_workers=2).reward == 1
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade, tmp_path, "4", "\\boxed{4}").result().reward == 1


def test_an_answer_that_takes_for_ever_to_work_out_is_masked(tmp_path):
    assert grade(tmp_path, "4", "\\boxed{9^{9^{9^{9}}}}", reward_timeout=1).status == "error"


def test_gsm8k_solutions_earn_full_marks(public):
    tasks = read_tasks(Maths(), str(public / "gsm8k/test.jsonl"))
    pairs = [(t, unscored(t, {"role": "assistant", "content": t.info["answer"]})) for t in tasks]
    assert [trace.reward for trace in Scorer(Maths()).score(pairs)] == [1] * 400


def test_thousands_are_read_where_commas_part_the_cells(tmp_path):
    (tmp_path / "m.csv").write_text('question,answer\nHow many?,"1,125"\n')
    (task,) = read_tasks(Maths(), str(tmp_path / "m.csv"))
    replies = [{"role": "assistant", "content": f"\\boxed{{{n}}}"} for n in ("1125", "1.125")]
    scored = Scorer(Maths()).score([(task, unscored(task, reply)) for reply in replies])
    assert [trace.reward for trace in scored] == [1, 0]


UNCLEAR = {
    "2,5": "write 2.5",
    "0,125": "write 0.125",
    "1,125": "1.125 or 1125",
    "#DIV/0!": "spreadsheet",
}


@pytest.mark.parametrize(("label", "cause"), UNCLEAR.items())
def test_a_spreadsheets_unclear_answer_is_refused(tmp_path, label, cause):
    (tmp_path / "m.csv").write_text(f"question;answer\nOne?;1\nHalf of 5?;{label}\n")
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read_tasks(Maths(), str(tmp_path / "m.csv"))
