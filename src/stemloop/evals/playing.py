"""Playing an evaluation's episodes, and handing each over as soon as it ends."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from typing import Protocol

from stemloop.records import Task, Trace
from stemloop.rollout.scheduler import Driver
from stemloop.rollout.scorer import Scorer


class Player(Protocol):
    driver: Driver
    scorer: Scorer

    def start(self, task: Task, sample: int) -> Future[Trace]: ...


def play(player: Player, wanted: Sequence[tuple[Task, int]]) -> Iterator[list[Trace]]:
    """Batches of traces that are not yet graded."""
    ready: list[Trace] = []

    def ended(task: Task, sample: int, outcome: Future[Trace]) -> None:
        meta = outcome.result().meta | {"sample": sample}
        ready.append(replace(outcome.result(), group_id=f"eval/{task.id}/0", meta=meta))

    for task, sample in wanted:
        player.start(task, sample).add_done_callback(partial(ended, task, sample))
    driver, left = player.driver, len(wanted)
    while left:
        while not ready:
            if not driver.pump():
                wait([future for _, future in driver._running.values()], None, FIRST_COMPLETED)
        batch, ready[:] = ready[:], []
        left -= len(batch)
        yield batch
