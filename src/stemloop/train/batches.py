"""A step's scored episodes, and the data that they give to train on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stemloop.learner.config import AlgoConfig
from stemloop.records import Datum, Trace, Turn
from stemloop.rollout.metrics import is_truncated
from stemloop.train.advantages import advantages, below, is_flat, overlong_penalty, token_weights


@dataclass
class Batch:
    """All groups that a step sampled, and the ones among them that it trains on."""

    sampled: list[list[Trace]] = field(default_factory=list)
    chosen: list[list[Trace]] = field(default_factory=list)
    sample_seconds: float = 0.0
    score_seconds: float = 0.0


def turns_to_data(
    turns: Sequence[Turn], weight: float = 1.0, advantage: float = 0.0
) -> list[Datum]:
    """Turns that extend one another make one datum, even with others between them.

    Only the model's own tokens have weight, each in the context that it was sampled in.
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
    return is_flat(_ranked(group, [trace.reward for trace in group]))


def _ranked(traces: Sequence[Trace], rewards: Sequence[float | None]) -> list[float | None]:
    """`rewards`, with each failed trace strictly below the graded ones of its group."""
    graded: dict[str | None, list[float]] = defaultdict(list)
    for trace, reward in zip(traces, rewards, strict=True):
        if trace.graded and reward is not None:
            graded[trace.group_id].append(reward)
    return [
        below(graded[trace.group_id]) if trace.status == "failed" else reward
        for trace, reward in zip(traces, rewards, strict=True)
    ]


def to_data(
    traces: Sequence[Trace], algo: AlgoConfig, limit: int, taught: bool = False
) -> tuple[list[Datum], list[float | None]]:
    """The data to train on, and each trace's advantage: None if the trace is masked."""
    shaped = [
        None
        if trace.reward is None
        else trace.reward + overlong_penalty(max(_lengths(trace)), limit, algo.overlong_share)
        for trace in traces
    ]
    found = advantages(_ranked(traces, shaped), [trace.group_id for trace in traces], algo)
    if algo.mask_truncated:
        found = [None if is_truncated(t) else a for t, a in zip(traces, found, strict=True)]
    live = [(t, a) for t, a in zip(traces, found, strict=True) if a is not None]
    weights = token_weights([sum(_lengths(trace)) for trace, _ in live], algo.average, limit)
    data = [
        datum
        # An episode with no advantage counts in the divisor, but has no gradient to compute.
        for (trace, advantage), weight in zip(live, weights, strict=True)
        if advantage or algo.kl or algo.entropy or taught
        for datum in turns_to_data(trace.turns, weight, advantage)
    ]
    return data, found


def _lengths(trace: Trace) -> list[int]:
    return [len(turn.tokens) for turn in trace.turns]


def with_advantages(batch: Batch, found: Sequence[float | None]) -> list[Trace]:
    """Every sampled trace, with the advantage that it was trained with."""
    chosen = [trace for group in batch.chosen for trace in group]
    given = {id(trace): advantage for trace, advantage in zip(chosen, found, strict=True)}
    return [
        replace(trace, meta={**trace.meta, "advantage": given.get(id(trace))})
        for group in batch.sampled
        for trace in group
    ]
