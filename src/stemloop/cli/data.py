"""The commands that prepare data: `ingest`, `curate` and `tasks`."""

import stemloop
from stemloop.cli import flags
from stemloop.cli.flags import Bool, Float, Int, Str, Strs, argument, option, switch, to_options
from stemloop.cli.printing import Output
from stemloop.records import Json


def ingest(
    sources: Strs = argument(
        "Files, folders, - (standard input), mlflow:EXPERIMENT or appinsights:WORKSPACE.",
        "SOURCE...",
    ),
    out: Str = option("The JSONL file to write. Required.", "FILE"),
    since: Str = option("Skip anything before this date, time or age (7d).", "TIME"),
    until: Str = option("Keep only conversations begun before this.", "TIME"),
    overlap: Str = option("How far back to pull again for late data. Default 24h.", "LENGTH"),
    feedback: Str = option("The name of the score that holds user ratings.", "NAME"),
    field: Strs = option(
        "Map a field to your column: correction='Better answer'. Repeatable.", "NAME=COLUMN"
    ),
    mlflow_uri: Str = option("The MLflow server to pull traces from.", "URL"),
    credential: Str = option("Azure sign-in method: cli or environment.", "KIND"),
    config: Str = flags.CONFIG,
    sets: Strs = flags.SETS,
) -> Output:
    """Convert logs and traces into one row per conversation."""
    given = dict(locals()) | {"sources": sources or None}
    pairs = given.pop("field") or ()
    if bad := [pair for pair in pairs if not all(pair.partition("="))]:
        raise stemloop.InputError(f"--field needs NAME=COLUMN, not {bad[0]!r}")
    given["fields"] = dict(pair.split("=", 1) for pair in pairs) or None
    summary = stemloop.ingest(**to_options(given))
    return Output(summary, _ingest_text(summary))


def curate(
    traces: str = argument("The file that ingest wrote, or - for stdin.", "TRACES", default=...),
    out: Str = option("The folder to write or replace. Required.", "DIR"),
    exclude: Strs = option("Drop prompts similar to those in this test set. Repeatable.", "FILE"),
    holdout: Float = option("The share of clusters to hold out for testing. Default 0.1.", "SHARE"),
    min_feedback: Float = option("The lowest good rating. Default 0.5.", "SCORE"),
    unrated: Str = option("Unrated replies: keep (the default), drop, or trust them as labels."),
    follow_ups: Bool = switch(
        "Make a task of every turn. Default: yes, unless a conversation has one label."
    ),
    limit: Int = option("Keep at most this many conversations, the most varied."),
    redact: Bool = switch("Replace PII and secrets by stand-ins. Default: on."),
    public: Strs = option("An e-mail address or number not to redact. Repeatable.", "CONTACT"),
    presidio: Str = option("Also redact names, with Presidio and this spaCy pipeline.", "PIPELINE"),
    originals: Bool = switch(
        "Keep the redacted values that tools look up, in DIR.originals. Default: on."
    ),
    env: Str = option("Keep only replies that pass this environment.", "NAME"),
    data: Str = option("Tasks with labels for --env, if traces lack them.", "FILE"),
    env_arg: Strs = flags.ENV_ARGS,
    config: Str = flags.CONFIG,
    sets: Strs = flags.SETS,
) -> Output:
    """Turn conversations into SFT data and GRPO tasks.

    It filters them, redacts PII, removes duplicates, and splits them into train and test sets.
    """
    report = stemloop.curate(**to_options(locals()))
    return Output(report, _curate_text(report))


def tasks(
    env: str = option("triage or retail; with --data, any environment.", "NAME", default=...),
    out: Str = option("The JSONL file to write the tasks to.", "FILE"),
    data: Str = option("Read the tasks from this file, and generate none.", "FILE"),
    split: Str = option("The split to generate: train (default), dev or test."),
    count: Int = option("How many tasks to generate, or to take from --data."),
    seed: Int = flags.SEED,
    traces: Str = option("Write a graded solution of each task here.", "FILE"),
    mistakes: Float = option("The share of --traces that make a mistake. Default 0.", "SHARE"),
    env_arg: Strs = flags.ENV_ARGS,
) -> Output:
    """Generate an environment's tasks, and solutions for SFT."""
    if not (out or traces):
        raise stemloop.InputError("nothing to write: pass --out, --traces or both")
    n = len(stemloop.tasks(**to_options(locals())))
    also = f", and a trace of each to {traces}" if traces else ""
    wrote = f"{n} tasks to {out}{also}" if out else f"{n} traces to {traces}"
    return Output({"out": out, "n": n, "traces": traces}, f"wrote {wrote}")


def _ingest_text(summary: Json) -> str:
    lines = _example_lines(summary["example"])
    if summary["pulled"] is not None:
        lines.append(f"pulled     {summary['pulled']:,} new or changed")
    lines.append(f"records    {summary['read']:,}")
    formats = _name_counts(summary["formats"])
    lines.append(f"wrote      {summary['conversations']:,} to {summary['out']} ({formats})")
    lines += _content_lines(summary["found"])
    if summary["outside_range"]:
        lines.append(f"left out   {summary['outside_range']:,} outside the range of time")
    if summary["set_aside"]:
        place, reasons = summary["set_aside_file"], _name_counts(summary["reasons"], 99)
        lines.append(f"set aside  {summary['set_aside']:,} in {place} ({reasons})")
        lines += [f"  {reason}: {cause[:300]}" for reason, cause in summary["causes"].items()]
    return "\n".join(lines)


def _example_lines(example: Json) -> list[str]:
    lines = [f"One conversation as it was read, from {example['source']}:"]
    if example["tools"]:
        lines.append(f"  tools      {', '.join(example['tools'])[:160]}")
    if example["earlier"]:
        lines.append(f"  ({example['earlier']:,} earlier messages)")
    for message in example["messages"]:
        verdict = f"  [{message['verdict']}]" if "verdict" in message else ""
        lines.append(f"  {message['role']:<10} {message['text']}{verdict}")
        if "correction" in message:
            lines.append(f"  corrected  {message['correction']}")
    return [*lines, ""]


def _content_lines(found: Json) -> list[str]:
    ratings = {kind: found[kind] for kind in ("approved", "bad", "unrated")}
    if found["off_scale"]:  # which of them are good is not known yet
        ratings = {"rated": found["approved"] + found["bad"], "unrated": found["unrated"]}
    if found["masked"]:
        ratings["not to be learned"] = found["masked"]
    advice = "; some are not on a scale of 0 to 1, so curate needs --min-feedback"
    tools = "on offer: " + ", ".join(found["tools"])[:160] if found["tools"] else "none on offer"
    lines = [f"replies    {found['replies']:,}, with {found['follow_ups']:,} follow-up questions"]
    if found["models"]:
        lines.append(f"models     {_name_counts(found['models'])}")
    lines += [
        f"tools      {found['tool_calls']:,} calls; {tools}",
        f"feedback   {_name_counts(ratings)}{advice if found['off_scale'] else ''}",
        f"corrected  {found['corrections']:,}",
        f"schemas    {found['schemas']:,} replies had a response_format",
    ]
    if others := _name_counts(found["other_scores"] | found["other_fields"], 12):
        lines.append(f"not used   {others}")
        lines.append("  If one is feedback, say so: --feedback NAME, or --field correction=NAME")
    return lines


def _name_counts(counts: Json, limit: int = 8) -> str:
    named = [f"{name} {count:,}" for name, count in counts.items()]
    return ", ".join(named[:limit] + ["..."] * (len(named) > limit))


def _curate_text(report: Json) -> str:
    tasks, turns, corrections = report["tasks"], report["turns"], report["corrections"]
    added, found, pairs = corrections["added"], corrections["found"], report["preferences"]
    lines = {
        "read": f"{report['read'] - added:,}" + (f", and {added:,} corrections" if added else ""),
        "dropped": _counts(report["reasons"]),
        "kept": f"{report['train']:,} train, {report['test']:,} test, "
        f"in {report['clusters']['count']:,} clusters",
        "learned": f"{sum(turns['learned'].values()):,} replies: {_counts(turns['learned'])}",
        "masked": _counts(turns["masked"]),
        "corrected": f"{corrections['learned']:,} of {found:,} are learned" if found else "",
        "pairs": f"{pairs['train']:,} train, {pairs['test']:,} test" if any(pairs.values()) else "",
        "tasks": f"{tasks['train']:,} train, {tasks['test']:,} test; "
        f"{tasks['follow_ups']:,} are follow-ups",
        "labels": _counts(tasks["label_origins"]),
        "no task": _counts(tasks["left_out"]) if tasks["left_out"] else "",
        "redacted": _counts(report["redactions"]),
        "public": ", ".join(report["public"]),
        "originals": f"those of {count:,} rows are beside the folder; keep that file private"
        if (count := report["originals"])
        else "",
        "version": report["sha256"][:12],
    }
    return "\n".join(f"{name:<9} {text}" for name, text in lines.items() if text)


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"
