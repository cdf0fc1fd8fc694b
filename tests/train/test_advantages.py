import math

import pytest

from stemloop.learner.config import AlgoConfig
from stemloop.train.advantages import group_advantages, overlong_penalty, token_weights
from stemloop.train.config import OptimConfig
from stemloop.train.trainer import adam_at

CENTRED = AlgoConfig(scale="none")


def test_groups_are_found_by_name_not_position():
    found = group_advantages([5, 0, 1, 5, 0, 0, 5], "baabaab", CENTRED)
    assert found == [0, -0.25, 0.75, 0, -0.25, -0.25, 0]


@pytest.mark.parametrize("gap", [None, math.nan, math.inf])
def test_an_unscored_reply_is_masked_not_punished(gap):
    assert group_advantages([1, gap, 0], "aaa", CENTRED) == [0.5, None, -0.5]
    assert group_advantages([1, gap], "aa", AlgoConfig(preset="rloo")) == [0, None]


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_rounding_residue_is_not_an_advantage(scale):
    for rewards in ([0.1] * 3, [0.1 + 0.2, 0.3, 0.3]):
        assert group_advantages(rewards, "aaa", AlgoConfig(scale=scale)) == [0, 0, 0]


def test_leave_one_out():
    found = group_advantages([0] + [0.95] * 7, "a" * 8, AlgoConfig(preset="rloo"))
    assert found == pytest.approx([-0.95] + [0.95 / 7] * 7)


def test_scaling_by_the_group_or_the_batch():
    rewards, groups = [0, 1, 0, 3], "aabb"
    by_group = group_advantages(rewards, groups, AlgoConfig())
    assert by_group == pytest.approx([-0.7071, 0.7071] * 2, abs=1e-3)
    by_batch = group_advantages(rewards, groups, AlgoConfig(scale="batch"))
    assert by_batch == pytest.approx([x / 2**0.5 for x in (-0.5, 0.5, -1.5, 1.5)], abs=1e-3)


@pytest.mark.parametrize(("length", "penalty"), [(100, 0), (16384, 0), (18432, -0.5), (20480, -1)])
def test_overlong_penalty(length, penalty):
    assert overlong_penalty(length, 20480, 0.2) == pytest.approx(penalty)
    assert overlong_penalty(length, 20480, 0) == 0


@pytest.mark.parametrize(
    ("average", "loss"), [("token", 2.5), ("reply", 2.0), ("constant", 1.0), ("none", 5.0)]
)
def test_the_divisor_covers_the_whole_step(average, loss):
    short, long = token_weights([1, 3], average, limit=5)
    assert short * 1 + long * (3 + 3 + 3) == pytest.approx(loss)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(schedule, rates):
    optim = OptimConfig(schedule=schedule, warmup_steps=2)
    assert [adam_at(n, 6, 1.0, optim).lr for n in range(1, 7)] == pytest.approx(rates, abs=1e-4)
