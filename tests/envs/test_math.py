from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from support import write_jsonl

from stemloop.envs.config import EnvConfig
from stemloop.envs.env import make_trace
from stemloop.envs.loading import read_tasks
from stemloop.envs.math.env import Math, MathProcess
from stemloop.errors import InputError
from stemloop.rollout.scorer import Scorer
from stemloop.utils.timeouts import EventLoop, RewardCall, RewardRunner


def grade(tmp_path, label, reply, **options):
    (task,) = read_tasks(
        Math(), write_jsonl(tmp_path / "m.jsonl", [{"problem": "?", "answer": label}])
    )
    trace = make_trace(task, {"role": "assistant", "content": reply})
    return Scorer(Math(), EnvConfig(**options)).score([(task, trace)])[0]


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
        ("#### Step 1\nSo \\boxed{3}.", "\\boxed{3}", 1),
        ("72", "Let me think.\n" * 500 + "It is 72.", 1),
        ("\\frac{\\pi}{2}", "<think>1</think><answer>\\frac{\\pi}{2}</answer>", 1),
        ("72", "<answer>There are 72 apples</answer>", 1),
        ("72", "<answer>71</answer><answer>72</answer>", 0),
        # e-notation
        ("3.1e8", "\\boxed{3.1 \\times 10^{8}}", 1),
        ("310000000", "It is 3.1e8.", 1),
        ("3.1", "It is 3.1e8.", 0),
        ("2e3", "\\boxed{3e2}", 0),
        ("2e-1", "\\boxed{0.2}", 1),
        ("2e-1", "\\boxed{-1 + 2e}", 1),
        ("6.02\\times 10^{23}", "\\boxed{60.2 \\times 10^{22}}", 1),
        # small numbers
        ("0.0000004", "\\boxed{0.0000002}", 0),
        ("0", "\\boxed{0.0000002}", 0),
        ("1.6\\times 10^{-19}", "\\boxed{-1.6\\times 10^{-19}}", 0),
        ("1.6\\times 10^{-19}", "\\boxed{16\\times 10^{-20}}", 1),
        ("2^{-100}", "\\boxed{2^{-101}}", 0),
        ("(1e-9, 2e-9)", "\\boxed{(2e-9, 1e-9)}", 0),
        ("y = 2\\times 10^{-20}x", "\\boxed{y = 3\\times 10^{-20}x}", 0),
        ("\\frac{1}{3000000}", "\\boxed{3.33333e-7}", 1),
        ("\\frac{1}{3}", "\\boxed{0.333333}", 1),
        # lists, and several values
        (["1.5\n"], "\\boxed{1.5}", 1),
        ('["15"]', "\\boxed{15}", 1),
        ("[1, 2]", "\\boxed{[1,2]}", 1),
        ("2, -3", "\\boxed{x=-3} and \\boxed{x=2}", 1),
        ("2, -3", "\\boxed{2}, \\boxed{-3}, \\boxed{1}", 0),
        ("\\boxed{2} or \\boxed{100}", "\\boxed{100, 2}", 1),
        ("\\boxed{2} or \\boxed{100}", "\\boxed{100}", 0),
        ("\\boxed{\\frac12}, or \\boxed{0.5}", "\\boxed{0.5}", 1),
        ("10^{10^{10}}", "\\boxed{10^{10^{10}}}", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_answers(tmp_path, label, reply, reward):
    trace = grade(tmp_path, label, reply)
    assert (trace.reward, trace.passed) == (reward, bool(reward))


def test_a_right_answer_scores_off_the_main_thread(tmp_path):
    assert grade(tmp_path, "4", "\\boxed{4}", reward_workers=2).reward == 1
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade, tmp_path, "4", "\\boxed{4}").result().reward == 1


@pytest.fixture(scope="module")
def patient():
    """Its limit is out of reach, so an answer must be seen to be huge."""
    with closing(MathProcess(cpu_seconds=30)) as process:
        assert process.is_right("4", ["\\boxed{2^2}"])
        yield process


@pytest.mark.parametrize(
    "huge", ["10^{10^{10}}", "x=2^{-9^{9^9}}", "((9!)!)!", "\\binom{10^{9}}{10^{8}}", "e^{9^{99}}"]
)
def test_a_huge_answer_is_wrong_at_once(patient, huge):
    child = psutil.Process(patient._child.pid)
    before = child.cpu_times().user
    assert not patient.is_right("4", [f"\\boxed{{{huge}}}"])
    assert child.cpu_times().user - before < 2


def test_a_tower_scores_0_in_a_worker_thread(tmp_path):
    trace = grade(tmp_path, "4", "\\boxed{10^{10^{10}}}", reward_workers=2)
    assert (trace.reward, trace.status) == (0, "ok")


def test_any_other_endless_answer_is_stopped_and_the_next_is_graded():
    with closing(MathProcess(cpu_seconds=1)) as process:
        assert not process.is_right("4", ["\\boxed{\\Gamma(10^{10})}"])
        assert process.is_right("4", ["\\boxed{4}"])


def test_an_interrupted_comparison_does_not_answer_the_next():
    with closing(MathProcess()) as process:
        job = RewardCall(lambda: process.is_right("4", ["\\boxed{4}"]))
        (result,) = RewardRunner(0.02, 0, EventLoop()).run(
            [job], lambda: False
        )  # it is still starting
        assert isinstance(result, TimeoutError)
        assert not process.is_right("4", ["\\boxed{5}"])


@pytest.mark.parametrize("truth", [{"ground_truth": "12"}, "{'ground_truth': ['12']}"])
def test_verls_rows(tmp_path, truth):
    row = {"prompt": [{"role": "user", "content": "5 + 7?"}], "reward_model": truth}
    (task,) = read_tasks(Math(), write_jsonl(tmp_path / "m.jsonl", [row]))
    assert task.info["gold"] == "12"


@pytest.mark.parametrize(("label", "cause"), [([2, 3], "all of its values"), ({"x": 2}, "text")])
def test_an_answer_with_no_one_reading_is_refused(tmp_path, label, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        grade(tmp_path, label, "2")


def test_gsm8k_solutions_earn_full_marks(public):
    tasks = read_tasks(Math(), str(public / "gsm8k/test.jsonl"))
    pairs = [(t, make_trace(t, {"role": "assistant", "content": t.info["answer"]})) for t in tasks]
    assert [trace.reward for trace in Scorer(Math()).score(pairs)] == [1] * 400


def test_thousands_are_read_where_commas_part_the_cells(tmp_path):
    (tmp_path / "m.csv").write_text('question,answer\nHow many?,"1,125"\n')
    (task,) = read_tasks(Math(), str(tmp_path / "m.csv"))
    replies = [{"role": "assistant", "content": f"\\boxed{{{n}}}"} for n in ("1125", "1.125")]
    scored = Scorer(Math()).score([(task, make_trace(task, reply)) for reply in replies])
    assert [trace.reward for trace in scored] == [1, 0]


UNCLEAR = {
    "2,5": "write 2.5",
    "7,2E+12": "write 7.2E",
    "0,125": "write 0.125",
    "1,125": "1.125 or 1125",
    "#DIV/0!": "spreadsheet",
}


@pytest.mark.parametrize(("label", "cause"), UNCLEAR.items())
def test_a_spreadsheets_unclear_answer_is_refused(tmp_path, label, cause):
    (tmp_path / "m.csv").write_text(f"question;answer\nOne?;1\nHalf of 5?;{label}\n")
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read_tasks(Math(), str(tmp_path / "m.csv"))
