"""From scored traces to the `Datum`s that the learner trains on."""

from collections import defaultdict
from collections.abc import Sequence

from stemloop.learner.config import AlgoConfig
from stemloop.records import Datum, Trace, Turn
from stemloop.rollout.metrics import is_truncated
from stemloop.train.advantages import (
    advantages,
    are_all_equal,
    overlong_penalty,
    reward_below,
    token_weights,
)


def trace_advantages(traces: Sequence[Trace], algo: AlgoConfig, limit: int) -> list[float | None]:
    """Each trace's advantage, or None if it is masked. `limit` is `max_new_tokens`."""
    rewards = [
        None
        if trace.reward is None
        else trace.reward + overlong_penalty(max(_lengths(trace)), limit, algo.overlong_share)
        for trace in traces
    ]
    values = advantages(_rank_failures_last(traces, rewards), [t.group_id for t in traces], algo)
    if algo.mask_truncated:
        return [None if is_truncated(t) else a for t, a in zip(traces, values, strict=True)]
    return values


def to_data(
    traces: Sequence[Trace],
    advantages: Sequence[float | None],
    algo: AlgoConfig,
    limit: int,
    distil: bool = False,
) -> list[Datum]:
    """The data for one update. Their weights already hold the loss's divisor."""
    unmasked = [(t, a) for t, a in zip(traces, advantages, strict=True) if a is not None]
    weights = token_weights([sum(_lengths(trace)) for trace, _ in unmasked], algo.average, limit)
    return [
        datum
        for (trace, advantage), weight in zip(unmasked, weights, strict=True)
        # An episode with no advantage counts in the divisor, but may have no gradient to compute.
        if advantage or algo.kl or algo.entropy or distil
        for datum in turns_to_data(trace.turns, weight, advantage)
    ]


def turns_to_data(
    turns: Sequence[Turn], weight: float = 1.0, advantage: float = 0.0
) -> list[Datum]:
    """Merge turns that extend one another into one datum, even with other turns between them.

    Only the sampled tokens get `weight`, each in the context that it was sampled in.
    """
    rows: list[tuple[list[int], list[float], list[float]]] = []
    for turn in turns:
        extended = [row for row in rows if list(turn.prompt[: len(row[0])]) == row[0]]
        if not extended:
            rows.append(([], [], []))
        tokens, weights, logprobs = max(extended, key=lambda row: len(row[0]), default=rows[-1])
        weights += [0.0] * (len(turn.prompt) - len(tokens)) + [weight] * len(turn.tokens)
        tokens += [*turn.prompt[len(tokens) :], *turn.tokens]
        logprobs += turn.logprobs
    return [Datum(tokens, weights, advantage, logprobs) for tokens, weights, logprobs in rows]


def is_zero_variance(group: Sequence[Trace]) -> bool:
    """Whether the group's rewards are all equal, so that it has nothing to teach."""
    return are_all_equal(_rank_failures_last(group, [trace.reward for trace in group]))


def _rank_failures_last(
    traces: Sequence[Trace], rewards: Sequence[float | None]
) -> list[float | None]:
    """Put each failed trace's reward strictly below the graded ones of its group."""
    graded: dict[str | None, list[float]] = defaultdict(list)
    for trace, reward in zip(traces, rewards, strict=True):
        if trace.graded and reward is not None:
            graded[trace.group_id].append(reward)
    return [
        reward_below(graded[trace.group_id]) if trace.status == "failed" else reward
        for trace, reward in zip(traces, rewards, strict=True)
    ]


def _lengths(trace: Trace) -> list[int]:
    return [len(turn.tokens) for turn in trace.turns]
