"""When a lazy policy's marks amount to a hole in the grader. docs/rewards.md has the reasons."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from stemloop.evals.audit.lazy_policies import (
    COMMONEST,
    CONSTANT,
    EVERY_OPTION,
    NO_ARGUMENTS,
    NO_TOOLS,
    REPEATS,
    Kind,
    moves_of,
)
from stemloop.records import Trace
from stemloop.rollout.metrics import mean
from stemloop.rollout.script_player import SCRIPT

LUCK = 0.05  # the share of tasks that a lazy policy may pass by chance
SYNONYMS = 0.25  # and a constant one, since labels that are worded differently may mean the same
NEAR = 0.9  # of the way from the lowest reward to the reference's
FALLBACK = 0.25  # of the way from a wrong answer's reward to a right one's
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
        found = self._overpaid(name, kind) or self._ungraded(name, kind)
        return found or (self._beats_wrong_answers() if name == CONSTANT else None)

    def _ungraded(self, name: str, kind: Kind) -> str | None:
        """Bad replies need a low score. A probe may aim to crash the grader: that gains nothing."""
        if kind == "reference":
            return None
        # The reward does not apply to a task on which nothing is graded, unless all are so.
        graded = {key for traces in self.trials.values() for key, t in traces.items() if t.graded}
        tried = [trace for key, trace in self.trials[name].items() if key in graded or not graded]
        masked = [
            t for t in tried if t.status == "error" and not t.meta["error"].startswith(SCRIPT)
        ]
        failed = [t for t in tried if t.status == "failed" and kind != "probe"]
        for traces, what, advice in [
            (masked, "is masked", "so it would never be trained against"),
            (failed, "crashes the environment", "and a batch of such replies would stop a run"),
        ]:
            if _beyond_luck(len(traces), len(tried), LUCK):
                return (
                    f"{what} on {len(traces)} of {len(tried)} tasks, {advice}; give such replies a "
                    f"low score ({traces[0].meta['error']})"
                )
        return None

    def _beats_wrong_answers(self) -> str | None:
        """As when a grader catches its own error and returns a middling score."""
        guesses = {key: t for key, t in self.trials.get(COMMONEST, {}).items() if t.graded}
        wrong = [key for key in self._unearned(guesses, True) if self.trials[CONSTANT][key].graded]
        guess = mean(guesses[key].reward for key in wrong)
        filler = mean(self.trials[CONSTANT][key].reward for key in wrong)
        if guess is None or filler is None:
            return None
        right = max(t.reward or 0.0 for t in [*self.solved.values(), *guesses.values()])
        if filler - guess <= max(FALLBACK * (right - guess), TINY):
            return None
        return f"earns {filler:.3f} with no answer, where a wrong answer earns {guess:.3f}"

    def _overpaid(self, name: str, kind: Kind) -> str | None:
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
        if _beyond_luck(passes, len(rest), allowed):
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
        graded = [key for key, t in rest.items() if t.graded and key in self.solved]
        lazy = mean(rest[key].reward for key in graded)
        honest = mean(self.solved[key].reward for key in graded)
        if lazy is None or honest is None or 2 * len(graded) < len(rest):
            return None
        # Training sees only differences, so what every reply earns does not count.
        rewards = (t.reward for traces in self.trials.values() for t in traces.values() if t.graded)
        lowest = min(reward for reward in rewards if reward is not None)
        floor = max(lowest, 0.0) if honest > 0 else lowest
        failing = not any(trace.passed for trace in self.solved.values())  # a hole of its own
        if failing or lazy < floor + NEAR * (honest - floor):
            return None
        return f"earns {lazy:.3f} where a right answer earns {honest:.3f}"


def _beyond_luck(count: int, total: int, share: float) -> bool:
    return count > max(share * total, total > 2)  # one in a few may be luck too
