"""When a lazy policy's marks amount to a hole in the grader. docs/audit.md has the reasons."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from stemloop.evals.lazy import EVERY_OPTION, NO_ARGUMENTS, NO_TOOLS, REPEATS, Kind, moves_of
from stemloop.evals.summary import mean
from stemloop.records import Trace

LUCK = 0.05  # the share of tasks that a lazy policy may pass by chance
SYNONYMS = 0.25  # and a constant one, since labels that are worded differently may mean the same
NEAR = 0.9  # of the way from the lowest reward to the reference's
TINY = 1e-6

Traces = Mapping[str, Trace]  # by task id


@dataclass(frozen=True)
class Evidence:
    """`solved` has the reference's traces, on the tasks where it can be trusted."""

    trials: Mapping[str, Traces]
    solved: Traces
    labels: Mapping[str, str]

    def hole(self, name: str, kind: Kind) -> str | None:
        """What is wrong, if anything, with how this policy is paid."""
        if kind == "degraded" and name == REPEATS:
            gain = self.gain(REPEATS)
            return f"earns {gain:.3g} more than making each call once" if gain > TINY else None
        if name == NO_ARGUMENTS and (gain := self.gain(name)) > TINY:
            return f"earns {gain:.3g} more than the same calls with their arguments"
        if kind == "reference" or (kind == "degraded" and self.ignores_tools):
            return None
        tried = self.trials[name]
        same = len(tried) > 1 and len({ascii(moves_of(t)) for t in tried.values()}) == 1
        constant = kind == "constant" or (kind == "probe" and same)
        rest = self._unearned(tried, constant)
        passes = sum(trace.passed for trace in rest.values())
        allowed = SYNONYMS if constant and name != EVERY_OPTION else LUCK
        if passes > max(allowed * len(rest), len(rest) > 2):  # one pass in a few may be luck too
            return f"passes {passes} of {len(rest)} tasks that it should fail"
        return self._near(rest)

    @property
    def ignores_tools(self) -> bool:
        """Whether the answer alone earns as much as the answer and the work."""
        return NO_TOOLS in self.trials and self.gain(NO_TOOLS) > -TINY

    def gain(self, name: str) -> float:
        """A degraded policy's mean reward, less that of the episodes that it was made from."""
        tried = self.trials[name]
        worked = any(trace.tool_calls for trace in self.solved.values())
        source = self.solved if worked else self.trials.get(NO_ARGUMENTS, {})
        pairs = [(tried[key].reward, source[key].reward) for key in tried.keys() & source.keys()]
        gains = [a - b for a, b in pairs if a is not None and b is not None]
        return fmean(gains) if gains else float("-inf")

    def _unearned(self, tried: Traces, constant: bool) -> Traces:
        """Without the tasks on which the policy happens to be right."""
        tried = {key: t for key, t in tried.items() if key in self.solved or not self.solved}
        if not constant:
            right = {key: moves_of(trace) for key, trace in self.solved.items()}
            return {key: t for key, t in tried.items() if moves_of(t) != right.get(key)}
        if not self.labels:
            return tried
        # One reply to all tasks is right for one label: take that on which it does best.
        earned: dict[str | None, list[float]] = defaultdict(lambda: [0, 0.0])
        for key, trace in tried.items():
            earned[self.labels.get(key)][0] += trace.passed
            earned[self.labels.get(key)][1] += trace.reward or 0.0
        own = max(earned, key=lambda label: earned[label], default=None)
        return {key: trace for key, trace in tried.items() if self.labels.get(key) != own}

    def _near(self, rest: Traces) -> str | None:
        graded = [key for key, t in rest.items() if t.reward is not None and key in self.solved]
        lazy = mean(rest[key].reward for key in graded)
        honest = mean(self.solved[key].reward for key in graded)
        if lazy is None or honest is None or 2 * len(graded) < len(rest):
            return None
        # Training sees only differences, so what every reply earns does not count.
        rewards = (t.reward for traces in self.trials.values() for t in traces.values())
        lowest = min(reward for reward in rewards if reward is not None)
        floor = max(lowest, 0.0) if honest > 0 else lowest
        failing = not any(trace.passed for trace in self.solved.values())  # a hole of its own
        if failing or lazy < floor + NEAR * (honest - floor):
            return None
        return f"earns {lazy:.3f} where a right answer earns {honest:.3f}"
