import json

import pytest
from support import read_jsonl, write_jsonl

import stemloop as sl

ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "8 + 9?"}],
    "reward_model": {"style": "rule", "ground_truth": "17"},
    "extra_info": {"index": 4},
}


@pytest.fixture
def score(tmp_path):
    def run(reward, row=ROW, replies=("It is 17", "It is 18")):
        saved = write_jsonl(tmp_path / "r.jsonl", [{"task_id": 0, "reply": r} for r in replies])
        data = write_jsonl(tmp_path / "q.jsonl", [row])
        sl.score(saved, env=reward, data=data, out=tmp_path / "out.jsonl")
        return read_jsonl(tmp_path / "out.jsonl")

    return run


def forgiving(solution_str, ground_truth):
    try:
        return float(solution_str.split()[-1] == ground_truth)
    except Exception:
        return 0.0


def full(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info.pop("index")) == ("sums", 4)
    return forgiving(solution_str, ground_truth)


def renamed(model_output: str, ground_truth: str, timeout_score: float = 0):
    return forgiving(model_output, ground_truth)


async def waiting(solution_str, **kwargs):
    return forgiving(solution_str, kwargs["ground_truth"])


def batch(data_sources, solution_strs, ground_truths, extra_infos):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    return [{"score": full(*row)} for row in rows]


@pytest.mark.parametrize("reward", [forgiving, full, renamed, waiting, batch])
def test_each_of_verls_forms_runs_unchanged(score, reward):
    assert [row["reward"] for row in score(reward)] == [1, 0]


def test_a_dicts_score_is_the_reward_and_its_other_numbers_are_logged(score):
    def dapo(solution_str, ground_truth):
        right = solution_str.endswith(ground_truth)
        return {"score": 1 if right else -1, "acc": right, "pred": solution_str[-2:]}

    assert [row["scores"] for row in score(dapo)] == [{"dapo": 1, "acc": 1}, {"dapo": -1, "acc": 0}]


def test_the_ground_truth_may_be_a_plain_field_but_not_missing(score):
    asked = {"prompt": "8 + 9?"}
    as_text = {"reward_model": json.dumps(ROW["reward_model"])}
    for label in ({"answer": "17"}, {"ground_truth": "17"}, as_text):
        assert score(forgiving, asked | label)[0]["reward"] == 1
    with pytest.raises(sl.InputError, match="task 0 has no ground truth"):
        score(forgiving, asked)


def test_calls_are_part_of_the_solution(score):
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 8}}\n</tool_call>'
    row = ROW | {"tools": [{"name": "add"}]}
    assert score(lambda solution_str: solution_str == call, row, [call])[0]["reward"] == 1


def typed(a: str, b: str):
    return 0


@pytest.mark.parametrize(
    "reward", [typed, lambda response, answer: 0, lambda solution_str, tests: 0]
)
def test_a_reward_that_expects_other_arguments_is_refused(score, reward):
    with pytest.raises(sl.InputError, match=r"must take \(task, trace\), or TRL's .* or verl's"):
        score(reward)
