"""A step's batch: which tasks come next, their scored replies, and the data to train on."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stemloop.algo.advantages import advantages, is_flat, overlong_penalty, token_weights
from stemloop.config import AlgoConfig, GrpoConfig
from stemloop.evals.summary import was_cut
from stemloop.records import Datum, Task, Trace
from stemloop.rollout.episodes import Episodes, seed_of


class TaskOrder:
    """Endless shuffled epochs. The position is all the state, so a resume can't lose a task."""

    def __init__(self, tasks: Sequence[Task], seed: int, position: int = 0) -> None:
        self.tasks, self.seed, self.position = tasks, seed, position
        self._epoch = -1
        self._order: list[Task] = []

    def take(self, count: int) -> list[Task]:
        taken = []
        for _ in range(count):
            epoch, index = divmod(self.position, len(self.tasks))
            if epoch != self._epoch:
                self._epoch, self._order = epoch, list(self.tasks)
                random.Random(seed_of(self.seed, epoch)).shuffle(self._order)
            taken.append(self._order[index])
            self.position += 1
        return taken


@dataclass
class Batch:
    """All groups that a step sampled, and the ones among them that it trains on."""

    sampled: list[list[Trace]] = field(default_factory=list)
    chosen: list[list[Trace]] = field(default_factory=list)
    sample_seconds: float = 0.0
    score_seconds: float = 0.0


def collect(episodes: Episodes, order: TaskOrder, step: int, config: GrpoConfig) -> Batch:
    batch, size = Batch(), config.group_size
    for attempt in range(1 + config.algo.refill):
        if not (lacking := config.prompts_per_step - len(batch.chosen)):
            break
        start = time.perf_counter()
        pairs = episodes.sample(order.take(lacking), size, config.temperature, f"{step}.{attempt}")
        sampled = time.perf_counter()
        traces = episodes.scorer.score(pairs, step - 1)
        batch.sample_seconds += sampled - start
        batch.score_seconds += time.perf_counter() - sampled
        groups = [traces[i : i + size] for i in range(0, len(traces), size)]
        batch.sampled += groups
        batch.chosen += [g for g in groups if not (config.algo.refill and flat(g))]
    return batch


def flat(group: Sequence[Trace]) -> bool:
    return is_flat([trace.reward for trace in group])


def to_data(
    traces: Sequence[Trace], algo: AlgoConfig, limit: int
) -> tuple[list[Datum], list[float | None]]:
    """The data to train on, and each trace's advantage: None if the trace is masked."""
    shaped = [
        None
        if trace.reward is None
        else trace.reward + overlong_penalty(len(trace.turns[0].tokens), limit, algo.overlong_share)
        for trace in traces
    ]
    found = advantages(shaped, [trace.group_id for trace in traces], algo)
    if algo.mask_truncated:
        found = [None if was_cut(t) else a for t, a in zip(traces, found, strict=True)]
    live = [(t.turns[0], a) for t, a in zip(traces, found, strict=True) if a is not None]
    weights = token_weights([len(turn.tokens) for turn, _ in live], algo.average, limit)
    data = [
        Datum(
            tokens=[*turn.prompt, *turn.tokens],
            weights=[0.0] * len(turn.prompt) + [weight] * len(turn.tokens),
            advantage=advantage,
            sampler_logprobs=turn.logprobs,
        )
        # A reply with no advantage counts in the divisor, but has no gradient to compute.
        for (turn, advantage), weight in zip(live, weights, strict=True)
        if advantage or algo.kl or algo.entropy
    ]
    return data, found


def with_advantages(batch: Batch, found: Sequence[float | None]) -> list[Trace]:
    """Every sampled trace, with the advantage that it was trained with."""
    chosen = [trace for group in batch.chosen for trace in group]
    given = {id(trace): advantage for trace, advantage in zip(chosen, found, strict=True)}
    return [
        replace(trace, meta={**trace.meta, "advantage": given.get(id(trace))})
        for group in batch.sampled
        for trace in group
    ]
