"""Grading traces. `failures` says what becomes of a trace whose reward or episode failed."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env, Reward
from stemloop.envs.failures import apply_failure_reward, failure_reward
from stemloop.envs.rewards import Grade, Pair, make_reward_jobs, parse_grades
from stemloop.errors import StemloopError, first_line
from stemloop.formats.originals import ORIGINALS_KEY, to_originals, to_surrogates
from stemloop.records import Task, Trace
from stemloop.rollout.episode import Agent, Episode
from stemloop.rollout.scheduler import Steps
from stemloop.utils.secrets import scrub
from stemloop.utils.timeouts import EventLoop, RewardRunner

log = logging.getLogger("stemloop")

PATIENCE = 8  # tasks in a row on which a reward gave nothing


class Scorer:
    """Use as a context manager: leaving it raises if no trace ever got a reward."""

    def __init__(self, env: Env, config: EnvConfig | None = None, steps: int = 0) -> None:
        self.env, self.config, self.steps = env, config or EnvConfig(), steps
        self.loop = EventLoop()
        self.meanwhile: Callable[[], bool] = lambda: False  # work to do while rewards wait
        self.floor = 0.0  # the reward of a failed episode, given all the rewards so far
        self._runner = RewardRunner(
            self.config.reward_timeout, self.config.reward_workers, self.loop
        )
        self._crash: str | None = None
        self._crashed_tasks = 0  # in a row
        self._any_ended = False
        self._failures: dict[str, BaseException] = {}
        self._worked: set[str] = set()
        self._reported: set[str] = set()
        self._streaks: dict[str, int] = defaultdict(int)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.loop.close()
        if kind is None:
            self.check()

    def check(self) -> None:
        """Stop if a reward has been tried, and has never worked, or if no episode has."""
        if self._crash and not self._any_ended:
            raise self._always_crashes()
        for name in self._failures.keys() - self._worked:
            raise self._always_fails(name)

    def play(self, task: Task, agent: Agent) -> Steps[Trace]:
        """An episode, run where this scorer runs the user's code."""
        return Episode(self.env, task, self.config, self.loop).play(agent)

    def score(self, pairs: Sequence[Pair], step: int = 0) -> list[Trace]:
        """`grade`, and stop the job if a reward or the episodes keep failing."""
        self._watch_episodes(pairs)
        traces = self.grade(pairs, step)
        ended = [i for i, (_, trace) in enumerate(pairs) if _ended(trace)]
        self._watch_rewards([traces[i] for i in ended], len({pairs[i][0].id for i in ended}))
        if any(trace.graded for trace in traces):
            self._report(traces)
        return traces

    def grade(self, pairs: Sequence[Pair], step: int = 0) -> list[Trace]:
        """The traces with their rewards. No reward sees one whose episode failed or is masked.

        A failed trace gets `floor`. A later batch can lower that: see `failures.floored`.
        """
        ended = [pair for pair in pairs if _ended(pair[1])]
        graded = {name: self._grade(name, fn, ended, step) for name, fn in self.env.rewards.items()}
        scored = (
            self._combine(task, trace, {name: grades[i] for name, grades in graded.items()})
            for i, (task, trace) in enumerate(ended)
        )
        traces = [next(scored) if _ended(trace) else trace for _, trace in pairs]
        # So that `curate` knows their stand-ins for what they are.
        traces = [
            replace(t, meta=t.meta | {ORIGINALS_KEY: task.info[ORIGINALS_KEY]})
            if ORIGINALS_KEY in task.info
            else t
            for (task, _), t in zip(pairs, traces, strict=True)
        ]
        self.floor = min(self.floor, failure_reward(traces))
        return apply_failure_reward(traces, self.floor)

    def _watch_episodes(self, pairs: Sequence[Pair]) -> None:
        crashes = [trace.meta["error"] for _, trace in pairs if not _ended(trace)]
        ended = len(crashes) < len(pairs)
        self._crash = crashes[-1] if crashes else self._crash
        self._any_ended |= ended
        self._crashed_tasks = 0 if ended else self._crashed_tasks + len({t.id for t, _ in pairs})
        if self._crashed_tasks >= PATIENCE:
            raise self._always_crashes()

    def _watch_rewards(self, traces: Sequence[Trace], tasks: int) -> None:
        for name in self.env.rewards if traces else ():
            barren = all(trace.scores[name] is None for trace in traces)
            self._streaks[name] = self._streaks[name] + tasks if barren else 0
            if self._streaks[name] >= PATIENCE:
                raise self._always_fails(name)
        if tasks >= PATIENCE and not any(trace.graded for trace in traces):
            raise StemloopError(
                f"every reply lacks one of the rewards {', '.join(self._failures)}, so none is "
                "graded. Where a reward does not apply, return 0.0 rather than None"
            )

    def _report(self, traces: Sequence[Trace]) -> None:
        """The first failure of each kind."""
        notes = {"error": "was masked", "failed": "failed, and gets the lowest reward"}
        for trace in traces:
            if trace.status in notes and trace.status not in self._reported:
                self._reported.add(trace.status)
                log.warning("an episode %s: %s", notes[trace.status], trace.meta["error"])

    def _always_crashes(self) -> StemloopError:
        return StemloopError(f"every episode fails. The last failure was in {self._crash}")

    def _grade(self, name: str, reward: Reward, pairs: Sequence[Pair], step: int) -> list[Grade]:
        groups = [own for _, own in make_reward_jobs(reward, pairs, step, self.steps)]
        found: dict[int, Grade] = {}
        # Until a reward has worked once, go in slices: one that always hangs must not take hours.
        while groups:
            size = len(groups) if name in self._worked else 4 * PATIENCE
            now, groups = groups[:size], groups[size:]
            found |= self._grade_groups(name, pairs, now, step)
            if failures := [g.failure for g in found.values() if g.failure is not None]:
                self._failures[name] = failures[-1]
            if any(grade.value is not None for grade in found.values()):
                self._worked.add(name)
            elif groups and all(isinstance(g.failure, TimeoutError) for g in found.values()):
                raise self._always_fails(name)
        return [found[i] for i in range(len(pairs))]

    def _grade_groups(
        self, name: str, pairs: Sequence[Pair], groups: list[list[int]], step: int
    ) -> dict[int, Grade]:
        """One bad reply fails a call that grades its whole group, and the others must not share
        its reward. So each is then tried alone, and those that work are graded together again."""

        def attempt(places: list[int]) -> dict[int, Grade]:
            return dict(
                zip(places, self.attempt(name, [pairs[i] for i in places], step), strict=True)
            )

        found = attempt([i for group in groups for i in group])
        for group in groups:
            if len(group) > 1 and all(found[i].failure and not found[i].masked for i in group):
                for i in group:
                    found |= attempt([i])
                if len(sound := [i for i in group if not found[i].failure]) > 1:
                    found |= attempt(sound)
        return found

    def attempt(self, name: str, pairs: Sequence[Pair], step: int) -> list[Grade]:
        """Run one reward."""
        reward = self.env.rewards[name]
        pairs = [(to_originals(task, task), to_originals(trace, task)) for task, trace in pairs]
        jobs = make_reward_jobs(reward, pairs, step, self.steps)
        results = self._runner.run([job for job, _ in jobs], self.meanwhile)
        found: dict[int, Grade] = {}
        for (_, own), result in zip(jobs, results, strict=True):
            found |= zip(own, parse_grades(result, len(own), reward), strict=True)
        return [found[i] for i in range(len(pairs))]

    def _always_fails(self, name: str) -> StemloopError:
        error = self._failures[name]
        if isinstance(error, StemloopError):  # a judge's, which says all there is to say
            return type(error)(self._scrub(f"the reward {name!r} keeps failing: {error}"))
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

    def _combine(self, task: Task, trace: Trace, grades: dict[str, Grade]) -> Trace:
        scores = {name: grade.value for name, grade in grades.items()}
        for name, grade in grades.items():
            for part, value in grade.parts.items():
                scores[f"{name}.{part}" if part in scores else part] = value
        reward = sum(
            self.env.weights[name] * (grade.value or 0.0) for name, grade in grades.items()
        )
        failures = {name: grade.failure for name, grade in grades.items() if grade.failure}
        if not failures:
            passed = self.env.is_passing_score(scores, reward)
            return replace(trace, scores=scores, reward=reward, passed=passed)
        error = "; ".join(self._describe(name, failure) for name, failure in failures.items())
        error = to_surrogates(error, task)
        trace = replace(trace, scores=scores, passed=False, meta=trace.meta | {"error": error})
        if all(grades[name].masked for name in failures):
            return replace(trace, reward=None, status="error")
        # Failing one reward must not spare it the penalties of the others.
        return replace(trace, reward=min(reward, 0.0), status="failed")

    def _describe(self, name: str, error: BaseException) -> str:
        return self._scrub(f"reward {name!r}: {type(error).__name__}: {first_line(error)}")

    def _scrub(self, text: str) -> str:
        return scrub(text, self.config.env_args)


def _ended(trace: Trace) -> bool:
    return trace.status not in ("error", "failed")
