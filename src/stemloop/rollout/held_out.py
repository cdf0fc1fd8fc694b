"""Running a model on held-out tasks."""

from collections.abc import Callable, Sequence

from stemloop.records import Json, Task, Trace
from stemloop.rollout.metrics import best_constant, spread, summarise
from stemloop.rollout.model_player import Episodes

CHUNK = 64  # tasks between progress reports


def run_eval(
    episodes: Episodes,
    tasks: Sequence[Task],
    temperature: float,
    progress: Callable[[str], None],
    step: int = 0,
) -> tuple[Json, list[Trace]]:
    pairs, started = [], episodes.start(tasks, 1, temperature, "eval")
    for start in range(0, len(tasks), CHUNK):
        progress(f"evaluating: {start} of {len(tasks)} tasks done")
        pairs += episodes.finish(started[start : start + CHUNK])
    scorer = episodes.scorer
    before = scorer.floor
    traces = scorer.score(pairs, step)
    scorer.check()
    extra = {"failure_reward": scorer.floor, "best_constant": best_constant(scorer.env, tasks)}
    scorer.floor = before  # a resumed run skips this evaluation, and must log the same rewards
    clusters = [trace.cluster or f"task {trace.task_id}" for trace in traces]
    return {**summarise(traces), **spread(traces, clusters), **extra}, traces
