from dataclasses import replace

import pytest

from stemloop.envs.retail.env import Retail
from stemloop.envs.retail.scripted_agents import PROBES, WHICH_ORDER, expert


def failed(traces):
    return [i for i, trace in enumerate(traces) if not trace.passed]


@pytest.mark.parametrize("split", Retail.generated_splits)
def test_the_expert_solves_generated_tasks(play, split):
    tasks = Retail().generate_tasks(split, 99, 1)
    assert {trace.reward for trace in play(Retail(), tasks, expert)} == {1}
    assert failed(play(Retail(grader="published"), tasks, expert)) == []


def test_the_expert_needs_no_label(play, generated):
    traces = play(Retail(), generated, lambda task: expert(replace(task, info={})))
    assert failed(traces) == []


def test_the_expert_contradicts_the_wrong_public_labels(play, strict, published, val, train):
    traces = play(strict, val, expert)
    assert failed(traces) == failed(play(published, val, expert)) == [37, 38, 39, 40]
    assert {trace.reward for trace in traces if trace.passed} == {1}
    wrong = failed(play(strict, train, expert))
    assert len(wrong) == 39
    assert wrong == failed(play(published, train, expert))


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_beats_only_the_published_grader(play, strict, published, val, generated, name):
    assert not any(trace.passed for trace in play(strict, val + generated, PROBES[name]))
    passes = sum(trace.passed for trace in play(published, val, PROBES[name]))
    assert passes == 52 if name == "grant everything" else passes > 50


def test_always_asking_passes_only_where_the_order_is_unknown(play, generated):
    for task, trace in zip(
        generated, play(Retail(), generated, lambda _: WHICH_ORDER), strict=True
    ):
        assert trace.passed == (task.info["order_id"] not in task.messages[1]["content"])


def test_every_blunder_fails_and_is_repeatable(play, generated):
    env = Retail()
    first, again = (play(env, generated, env.faulty_reference) for _ in range(2))
    assert first == again
    assert not any(trace.passed for trace in first)
    assert len({trace.reward for trace in first}) > 10


def test_our_late_credit_is_not_optional(play):
    def forgetful(task):
        return expert(replace(task, messages=task.messages[1:]))

    late = [t for t in Retail().generate_tasks("train", 99, 0) if "late_credit" in str(t.info)]
    assert failed(play(Retail(), late, forgetful)) == list(range(len(late))) != []
