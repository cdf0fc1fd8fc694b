"""The commands that check a reward: `audit` and `score`."""

from collections.abc import Iterable, Iterator

import stemloop
from stemloop.cli import flags
from stemloop.cli.flags import Int, Str, Strs, argument, option, to_options
from stemloop.cli.printing import REJECTED, Output, plain_table, shorten
from stemloop.records import Json
from stemloop.utils.console import format_metrics, format_number

MAX_CONTRADICTED = 10  # tasks printed that the reference fails


def audit(
    env: Str = flags.ENV,
    data: Str = flags.DATA,
    eval_data: Str = option("Held-out tasks, to check for wrong labels and overlap.", "FILE"),
    model: Str = flags.MODEL,
    out: Str = option("Write the whole report here, as JSON.", "FILE"),
    limit: Int = option("Audit the first N tasks. Default: a sample of 200."),
    group_size: Int = option("Episodes of --model for each task. Default 8."),
    max_new_tokens: Int = flags.MAX_NEW_TOKENS,
    seed: Int = flags.SEED,
    env_arg: Strs = flags.ENV_ARGS,
    config: Str = flags.CONFIG,
    sets: Strs = flags.SETS,
) -> Output:
    """Check a reward for reward hacking, before you train on it.

    Exits with 3 if a script earns the reward without doing the work. Tools really run. With
    --model, it also advises whether to prompt that model, use SFT first, or start RL.
    """
    report = stemloop.audit(**to_options(locals()))
    return Output(report, _audit_text(report), 0 if report["ok"] else REJECTED)


def score(
    traces: str = argument(
        "Saved replies or episodes, with task ids or in the tasks' order.", "TRACES", default=...
    ),
    env: Str = flags.ENV,
    data: Str = flags.DATA,
    out: Str = option("The file to write the graded rows to. Required.", "FILE"),
    against: Str = option("A second environment to compare grades with.", "NAME"),
    against_arg: Strs = option(
        "An option of --against or, without it, of a second --env.", "KEY=VALUE"
    ),
    env_arg: Strs = flags.ENV_ARGS,
    config: Str = flags.CONFIG,
    sets: Strs = flags.SETS,
) -> Output:
    """Grade saved replies, or compare two graders on them. No model is run."""
    given = dict(locals())
    against_sets = [f"against_args.{pair}" for pair in given.pop("against_arg") or []]
    summary = stemloop.score(**to_options(given | {"sets": against_sets + (sets or [])}))
    return Output(summary, _score_text(summary))


def _audit_text(report: Json) -> str:
    rows = [["policy", "tasks", "reward", "pass", ""]]
    for row in report["policies"]:
        scores = format_number(row["reward"]), format_number(row["pass_rate"], ".1%")
        rows.append([row["name"], str(row["n"]), *scores, "HOLE" if row["hole"] else ""])
    sections: list[Iterable[str]] = [
        [plain_table(rows, str.rjust)],
        _check_lines(report),
        _model_lines(report["model"]) if report["model"] else [],
        (f"warning: {text}" for text in report["warnings"]),
        (f"hole: {text}" for text in report["holes"]),
        ["No hole found." if report["ok"] else "Mend the grader before training on it."],
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _check_lines(report: Json) -> Iterator[str]:
    regraded, overlap = report["determinism"], report["overlap"]
    if report["n"] < report["tasks"]:
        yield f"policies ran on {report['n']} of {report['tasks']} tasks"
    yield f"graded twice: {regraded['changed']} of {regraded['n']} rewards changed"
    if overlap:
        yield (
            f"overlap: of {overlap['n']} test tasks, {len(overlap['prompts'])} share a prompt with "
            f"training and {len(overlap['clusters'])} a cluster"
        )
    else:
        yield "overlap: not checked; pass --eval-data"
    for entry in report["contradicted"][:MAX_CONTRADICTED]:
        reply = _one_line(entry["reference"])
        outcome = entry["error"] or f"earns {entry['reward']:.3f} with {reply!r}"
        place = f"{entry['file'] or 'generated'}, row {entry['row']}"
        yield f"contradicted: {place}, id {_one_line(entry['task_id'])}: the reference {outcome}"
    if (more := len(report["contradicted"]) - MAX_CONTRADICTED) > 0:
        yield f"and {more} more; --json lists them all"


def _model_lines(metrics: Json) -> Iterator[str]:
    yield f"model: {format_metrics(metrics)}"
    yield (
        f"of {metrics['groups']} groups, {metrics['all_right']:.0%} are all right, "
        f"{metrics['mixed']:.0%} mixed and {metrics['all_wrong']:.0%} all wrong"
    )
    yield f"advice: {metrics['advice']}"


def _score_text(new: Json) -> str:
    headline = f"{new['n']} replies  {format_metrics(new)}"
    if not (old := new.get("against")):
        return headline

    def compare(name: str, was: float | None, now: float | None, by: float | None) -> list[str]:
        return [name, format_number(was), format_number(now), format_number(by, "+.3f")]

    rows = [
        ["", "--against", "--env", "change"],
        ["pass rate", *(format_number(side["pass_rate"], ".1%") for side in (old, new)), ""],
        compare("reward", old["reward"], new["reward"], old["change"]),
    ]
    for name, by in old["changes"].items():
        rows.append(compare(name, old["rewards"].get(name), new["rewards"].get(name), by))
    lines = [headline, "", plain_table(rows, str.rjust), ""]
    lines.append(
        f"{old['changed']} of {old['compared']} changed: {old['newly_passed']} pass only under "
        f"--env, {old['newly_failed']} only under --against"
    )
    for row in old["moved_most"]:
        parts = ", ".join(f"{name} {by:+.2f}" for name, by in row["changes"].items())
        lines.append(
            f"  row {row['row']}, task {_one_line(row['task_id'])}: "
            f"{row['against']:.3f} to {row['reward']:.3f}  {parts}".rstrip()
        )
    return "\n".join(lines)


def _one_line(text: str) -> str:
    return shorten(" ".join(text.split()), 100)
