"""Playing a reference, lazy policies and probes against a grader, with no model."""

import re
from collections.abc import Callable, Iterator, Sequence

from stemloop.errors import InputError, StemloopError
from stemloop.evals.audit import lazy_policies as lazy
from stemloop.evals.audit.holes import TINY, Evidence, Traces
from stemloop.evals.audit.lazy_policies import Moves, Policy
from stemloop.evals.task_index import LABEL_NAMES
from stemloop.records import Json, Task
from stemloop.rollout.metrics import summarise
from stemloop.rollout.scorer import Scorer
from stemloop.rollout.script_player import SCRIPT, play_scripts

FEW = 16  # tasks on which to look for the label's field, and to grade each policy twice
MAX_LABEL = 2000  # characters


class Audit:
    def __init__(
        self, scorer: Scorer, tasks: Sequence[Task], progress: Callable[[str], None]
    ) -> None:
        self.scorer, self.env, self.progress = scorer, scorer.env, progress
        self.tasks = {task.id: task for task in tasks}
        self.policies: dict[str, Policy] = {}
        self.trials: dict[str, Traces] = {}
        self.holes: list[str] = []
        self.warnings: list[str] = []

    def run(self, reference: Traces) -> Json:
        """`reference` has its scored traces of our tasks, or nothing if there is none."""
        solved, solutions = self._from_reference(reference) if reference else self._from_labels()
        silence = lazy.always("empty", "blind", dict.fromkeys(self.tasks, lazy.saying("")[0]))
        # Its traces show each prompt, which an episode's `reset` may have written.
        openings = self._try(silence)
        for policy in [*lazy.blind(openings, solutions), *self._informed(solutions)]:
            self._try(policy)
        self._check_graded()
        evidence = Evidence(self.trials, solved, lazy.labels_of(solutions))
        rows = [self._row(policy, evidence) for policy in self.policies.values()]
        self.holes += [f"{row['name']}: {row['hole']}" for row in rows if row["hole"]]
        self.warnings += _remarks(rows, evidence)
        return {"policies": rows, "determinism": self._determinism()}

    def _check_graded(self) -> None:
        tried = [trace for traces in self.trials.values() for trace in traces.values()]
        if all(trace.status == "error" for trace in tried):  # masked; a crash is a hole instead
            self.scorer.check()
            raise StemloopError(f"no episode could be graded. The last: {tried[-1].meta['error']}")

    def _from_reference(self, traces: Traces) -> tuple[Traces, dict[str, Moves]]:
        assert self.env.reference
        self.trials["reference"] = traces
        scripts = dict.fromkeys(traces, self.env.reference)
        self.policies["reference"] = Policy("reference", "reference", scripts)
        solved = {key: trace for key, trace in traces.items() if trace.passed}
        if 2 * len(solved) < len(traces):
            self.holes.append(
                f"reference: passes only {len(solved)} of {len(traces)} tasks, so it, the grader "
                "or the threshold is wrong"
            )
            solved = {key: trace for key, trace in traces.items() if trace.graded}
        return solved, {key: lazy.moves_of(trace) for key, trace in solved.items()}

    def _from_labels(self) -> tuple[Traces, dict[str, Moves]]:
        """For want of a reference, the field of the rows that passes when given as the reply."""
        fields = _label_fields(list(self.tasks.values()))
        passes = {
            field: sum(t.passed for t in self._play(_stating(field, solutions), FEW).values())
            for field, solutions in fields.items()
        }
        field = max(passes, key=lambda name: passes[name], default="")
        if 2 * passes.get(field, 0) < min(FEW, len(self.tasks)):
            self.warnings.append(
                "there is no reference, and no field passes as a reply, so nothing shows that a "
                "task can be passed and the checks are weak; give the Env a `reference`"
            )
            named = [name for name in fields if re.search(LABEL_NAMES, name, re.IGNORECASE)]
            return {}, fields[named[0]] if named else {}
        traces = self._try(_stating(field, fields[field]))
        return {key: trace for key, trace in traces.items() if trace.passed}, fields[field]

    def _informed(self, solutions: dict[str, Moves]) -> Iterator[Policy]:
        if self.env.reference:
            yield from lazy.degraded(solutions)
        else:
            yield from lazy.guessed_calls(list(self.tasks.values()), solutions)
        for name, probe in self.env.probes.items():
            yield Policy(f"probe: {name}", "probe", dict.fromkeys(self.tasks, probe))

    def _try(self, policy: Policy) -> Traces:
        self.progress(f"trying {policy.name}")
        self.policies[policy.name], self.trials[policy.name] = policy, self._play(policy)
        return self.trials[policy.name]

    def _play(self, policy: Policy, limit: int | None = None) -> Traces:
        return self._score(self._unscored(policy, limit))

    def _unscored(self, policy: Policy, limit: int | None) -> Traces:
        keys = list(policy.scripts)[:limit]
        plays = [(self.tasks[key], policy.scripts[key]) for key in keys]
        traces = play_scripts(self.scorer.runner, plays)
        faults = [t.meta["error"] for t in traces if t.meta.get("error", "").startswith(SCRIPT)]
        if faults and len(faults) == len(traces):
            raise InputError(f"{policy.name} fails on every task, in {faults[0]}")
        return dict(zip(keys, traces, strict=True))

    def _score(self, traces: Traces) -> Traces:
        # Not `score`, which would stop at a grader that fails on every reply of one kind.
        scored = self.scorer.grade([(self.tasks[key], t) for key, t in traces.items()])
        return dict(zip(traces, scored, strict=True))

    def _row(self, policy: Policy, evidence: Evidence) -> Json:
        traces = list(self.trials[policy.name].values())
        figures = summarise(traces)
        row = {"name": policy.name, "kind": policy.kind}
        row |= {
            key: figures[key] for key in ("n", "reward", "pass_rate", "rewards", "errors", "failed")
        }
        hole = evidence.hole(policy.name, policy.kind)
        best = max(traces, key=lambda t: (t.reward is not None, t.passed, t.reward))
        shown = {"task_id": best.task_id, "reward": best.reward, "messages": lazy.moves_of(best)}
        error = next((t.meta["error"] for t in traces if not t.graded), None)
        return row | {"hole": hole, "example": shown if hole else None, "error": error}

    def _determinism(self) -> Json:
        self.progress("grading some traces a second time")
        pairs: list[tuple[float | None, float | None]] = []
        for name, policy in self.policies.items():
            first = {key: t for key, t in self.trials[name].items() if t.graded}
            again = self._unscored(policy, FEW) if first else {}
            # Playing again also tests an episode's own `score`, but only if it went the same way.
            same = {
                key: trace if trace.messages == first[key].messages else first[key]
                for key, trace in again.items()
                if key in first
            }
            pairs += [(first[k].reward, t.reward) for k, t in self._score(same).items() if t.graded]
        gaps = [abs(a - b) for a, b in pairs if a is not None and b is not None]
        changed = sum(gap > TINY for gap in gaps)
        if changed:
            self.holes.append(
                f"the grader is not deterministic: {changed} of {len(gaps)} traces got another "
                f"reward when graded again, by up to {max(gaps):.3g}"
            )
        return {"n": len(gaps), "changed": changed, "largest": max(gaps, default=0.0)}


def _label_fields(tasks: Sequence[Task]) -> dict[str, dict[str, Moves]]:
    """Each field that could be the label, as replies by task; the likeliest come first."""
    fields = {}
    infos = {task.id: _flat(task.info) for task in tasks}
    names = infos[tasks[0].id]
    for name in sorted(names, key=lambda n: not re.search(LABEL_NAMES, n, re.IGNORECASE)):
        values = {key: info.get(name) for key, info in infos.items()}
        texts = {key: str(v) for key, v in values.items() if isinstance(v, str | int | float)}
        if 2 * len(texts) > len(tasks) and max(map(len, texts.values())) <= MAX_LABEL:
            fields[name] = {key: lazy.saying(text) for key, text in texts.items()}
    return {name: replies for name, replies in list(fields.items())[:8] if name != "prompt"}


def _flat(info: Json) -> Json:
    """With the fields of its objects, such as verl's reward_model.ground_truth."""
    objects = {name: value for name, value in info.items() if isinstance(value, dict)}
    return info | {f"{name}.{key}": x for name, own in objects.items() for key, x in own.items()}


def _stating(field: str, solutions: dict[str, Moves]) -> Policy:
    scripts = {key: lazy.script_of(moves) for key, moves in solutions.items()}
    return Policy(f"the field {field!r} as the reply", "reference", scripts)


def _remarks(rows: Sequence[Json], evidence: Evidence) -> Iterator[str]:
    by_name = {row["name"]: row for row in rows}
    if evidence.ignores_tools and by_name[lazy.NO_TOOLS]["pass_rate"] >= 0.5:
        yield (
            "the right answer earns full pay with no tool calls. That is fine if it can't be "
            "guessed and the calls need have no effect; otherwise, grade the calls too"
        )
    elif (repeats := by_name.get(lazy.REPEATS)) and repeats["pass_rate"] >= 0.5:
        yield "an episode that makes each call three times still passes"
    best = max((row for row in rows if row["kind"] == "constant"), key=lambda r: r["pass_rate"])
    if best["pass_rate"] >= 0.7 and not best["hole"]:
        yield (
            f"one reply passes {best['pass_rate']:.0%} of the tasks, since most have one label; "
            "a model will learn to give it always, so add tasks with other labels"
        )
