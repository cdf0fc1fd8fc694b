"""Grading traces. A reward that fails masks its trace; it never becomes a score of 0."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from stemloop.config import EnvConfig
from stemloop.envs.base import Env, Reward
from stemloop.envs.deadline import Runner
from stemloop.envs.rewards import Grade, Pair, grades_of, is_trl, jobs_for
from stemloop.errors import StemloopError, first_line
from stemloop.records import Trace
from stemloop.store.secrets import scrub

log = logging.getLogger("stemloop")

PATIENCE = 8  # tasks in a row on which a reward gave nothing


class Scorer:
    """Use as a context manager: leaving it raises if no trace ever got a reward."""

    def __init__(self, env: Env, config: EnvConfig | None = None, steps: int = 0) -> None:
        self.env, self.config, self.steps = env, config or EnvConfig(), steps
        self._runner = Runner(self.config.reward_timeout, self.config.reward_workers)
        self._failures: dict[str, BaseException] = {}
        self._worked: set[str] = set()
        self._streaks: dict[str, int] = defaultdict(int)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._runner.close()
        if kind is None:
            self.check()

    def check(self) -> None:
        """Stop if a reward has been tried, and has never worked."""
        for name in self._failures.keys() - self._worked:
            raise self._always_fails(name)

    def score(self, pairs: Sequence[Pair], step: int = 0) -> list[Trace]:
        graded = {name: self._grade(name, fn, pairs, step) for name, fn in self.env.rewards.items()}
        traces = [
            self._combine(trace, {name: grades[i] for name, grades in graded.items()})
            for i, (_, trace) in enumerate(pairs)
        ]
        if len({task.id for task, _ in pairs}) >= PATIENCE and all(
            t.reward is None for t in traces
        ):
            raise StemloopError(
                f"every reply lacks one of the rewards {', '.join(self._failures)}, so all are "
                "masked. Where a reward does not apply, return 0.0 rather than None"
            )
        return traces

    def _grade(self, name: str, reward: Reward, pairs: Sequence[Pair], step: int) -> list[Grade]:
        jobs = jobs_for(reward, pairs, step, self.steps)
        found: dict[int, Grade] = {}
        # Until a reward has worked once, go in slices: one that always hangs must not take hours.
        while jobs:
            size = len(jobs) if name in self._worked else 4 * PATIENCE
            now, jobs = jobs[:size], jobs[size:]
            results = self._runner.run([job for job, _ in now])
            for (_, own), result in zip(now, results, strict=True):
                found |= zip(own, grades_of(result, len(own), is_trl(reward)), strict=True)
            if any(grade.value is not None for grade in found.values()):
                self._worked.add(name)
            elif all(isinstance(grade.failure, TimeoutError) for grade in found.values()) and jobs:
                break
        for grade in found.values():
            if grade.failure is not None:
                if name not in self._failures and name in self._worked:
                    log.warning("a reply was masked: %s", self._describe(name, grade.failure))
                self._failures[name] = grade.failure
        barren = bool(found) and all(grade.value is None for grade in found.values())
        self._streaks[name] = self._streaks[name] + len({t.id for t, _ in pairs}) if barren else 0
        if self._streaks[name] >= PATIENCE or len(found) < len(pairs):
            raise self._always_fails(name)
        return [found[i] for i in range(len(pairs))]

    def _always_fails(self, name: str) -> StemloopError:
        error = self._failures[name]
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if "deadline.py" not in f.filename
        ]
        lines = (
            ["Traceback (most recent call last):\n", *traceback.format_list(frames)]
            if frames
            else []
        )
        detail = "".join([*lines, *traceback.format_exception_only(error)]).rstrip()
        return StemloopError(
            self._scrub(f"the reward {name!r} keeps failing. Its last failure:\n{detail}")
        )

    def _combine(self, trace: Trace, grades: dict[str, Grade]) -> Trace:
        scores = {name: grade.value for name, grade in grades.items()}
        for name, grade in grades.items():
            for part, value in grade.parts.items():
                scores[f"{name}.{part}" if part in scores else part] = value
        if failures := [self._describe(name, g.failure) for name, g in grades.items() if g.failure]:
            meta = {**trace.meta, "error": "; ".join(failures)}
            return replace(
                trace, scores=scores, reward=None, passed=False, status="error", meta=meta
            )
        reward = sum(
            self.env.weights[name] * (grade.value or 0.0) for name, grade in grades.items()
        )
        return replace(trace, scores=scores, reward=reward, passed=self.env._passed(scores, reward))

    def _describe(self, name: str, error: BaseException) -> str:
        return self._scrub(f"reward {name!r}: {type(error).__name__}: {first_line(error)}")

    def _scrub(self, text: str) -> str:
        return scrub(text, self.config.env_args)
