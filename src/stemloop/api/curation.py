"""`curate`: from traces to SFT data and GRPO tasks."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from stemloop.api.console import reporting
from stemloop.api.curation_graders import EnvGrader, judge_of, judged
from stemloop.api.failures import explained
from stemloop.api.setup import label_of
from stemloop.config.curation import CurateConfig
from stemloop.data.curate import output
from stemloop.data.curate.chats import Chat, holds_spans, read_chats
from stemloop.data.curate.choose import Choice
from stemloop.data.curate.earlier import Earlier
from stemloop.data.curate.exclusion import Exclusion, read_excluded
from stemloop.data.curate.ledger import Ledger
from stemloop.data.curate.presidio import Presidio
from stemloop.data.curate.public import Survey, values_of
from stemloop.data.curate.redact import Rules, redact
from stemloop.data.curate.split import Split
from stemloop.data.curate.spool import Spool, spool_in
from stemloop.data.curate.wording import Boilerplate
from stemloop.envs.loading import load_env
from stemloop.envs.scorer import Scorer
from stemloop.errors import InputError
from stemloop.records import Json
from stemloop.store import files, originals, outputs, secrets
from stemloop.store.settings import resolve
from stemloop.store.stream import name_of

log = logging.getLogger("stemloop")

BATCH = 256
BATCH_CHARS = 2**23


def curate(traces: str | Path, *, config: str | Path | None = None, **options: Any) -> Json:
    """Check, redact, de-duplicate, filter and split the traces in a file.

    Replaces the folder `out` with SFT data, tasks, every dropped row with its reason, and the
    report, which is also returned.
    """
    with reporting() as progress, explained(), ExitStack() as stack:
        given = None if isinstance(options.get("env"), str) else options.pop("env", None)
        named = {"env": label_of(given)} if given else {}
        settings, source = resolve(CurateConfig, config, options | named), str(traces)
        out = Path(settings.out).expanduser().resolve()
        inputs = [source, *settings.exclude, settings.data]
        if settings.judge.cache and Path(
            settings.judge.cache
        ).expanduser().resolve().is_relative_to(out):
            raise InputError(f"--out would replace {settings.judge.cache}, the judge's cache")
        access = stack.enter_context(outputs.claim(out, inputs, output.is_curated, folder=True))
        originals.check_ours(originals.file_beside(out))
        grader = None
        if settings.env or settings.rewards or settings.data or settings.env_args:
            grader = EnvGrader(stack.enter_context(Scorer(load_env(settings, given), settings)))
        judge = judge_of(settings.judge)
        values_of(settings.public or ())
        presidio = Presidio(settings.presidio) if settings.presidio else None
        excluded = [chat for file in settings.exclude for chat in read_excluded(file)]

        scratch = next(folder for folder in out.parents if folder.exists())
        with spool_in(scratch) as raw:
            progress(f"reading {name_of(source)}")
            boilerplate, survey = Boilerplate(), Survey() if settings.redact else None
            count = _read(source, raw, boilerplate, survey, settings)
            described = {"name": name_of(source), "sha256": _sha256(source, raw)}
            for chat in excluded:
                boilerplate.see(chat.messages)
            boilerplate.settle()
            rules, public, recurring = None, [], []
            if survey:
                public = survey.public() if settings.public is None else settings.public
                rules = Rules(values_of(public), survey.usual(), presidio)
                recurring, survey = survey.recurring(rules.public), None  # frees its counts
            near = settings.paraphrase_similarity
            exclusion = Exclusion(excluded, boilerplate, near, rules) if excluded else None
            ledger = Ledger(count, settings, boilerplate, exclusion, grader, rules)
            clean = stack.enter_context(spool_in(scratch))
            _examine(raw, clean, ledger, progress)
        if grader:
            grader.check()

        progress("choosing and splitting")
        choice = Choice(ledger, partial(judged, judge, settings, clean) if judge else None)
        split = Split(ledger, choice.kept if choice.kept.any() else choice.tasks)
        outputs.check_replaceable(
            out, [], output.is_curated
        )  # again, since that may have taken hours
        with files.new_folder(out, access) as folder:
            report = _report(choice, split, output.write(folder, clean, choice, split))
            output.move_originals(folder, out, report["originals"])
            report |= {"public": public, "recurring": recurring, "input": described}
            report["config"] = secrets.redact(settings.model_dump(exclude={"out"}))
            files.write_json(folder / "report.json", report)
        _advise(report, choice)
    return report


def _read(
    source: str, spool: Spool, boilerplate: Boilerplate, survey: Survey | None, config: CurateConfig
) -> int:
    count, readable, first = 0, False, None
    has_floor = "min_feedback" in config.model_fields_set or "feedback" in config.min_scores
    earlier = Earlier(source, config.data, config.originals)
    for chat in map(spool.add_if_small, map(earlier.link, read_chats(source))):
        if not has_floor and (rating := chat.scores.get("feedback") or 0) > 1:
            raise InputError(
                f"{chat.where}: a feedback of {rating:g} is not on a scale of 0 to 1; "
                "give the lowest that is good as min_feedback (--min-feedback 4, for five stars)"
            )
        count, readable, first = count + 1, readable or bool(chat.messages), first or chat
        boilerplate.see(chat.messages)
        if survey:
            survey.see(chat)
    if first is None:
        raise InputError(f"{name_of(source)} has no rows")
    if not readable and holds_spans(first):
        raise InputError(
            f"{name_of(source)} holds spans or a provider's log, not conversations; "
            f"first run: stemloop ingest {source} --out traces.jsonl"
        )
    if not readable:
        raise InputError(f"no row can be read. {first.where}: {redact(first).chat.detail}")
    return count


def _sha256(source: str, spool: Spool) -> str:
    """Of the file or, for a pipe or a data set, of what was read from it."""
    if source != "-" and (path := Path(source).expanduser()).is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return spool.sha256()


def _examine(raw: Spool, clean: Spool, ledger: Ledger, progress: Callable[[str], None]) -> None:
    progress(f"checking {len(ledger.rows):,} traces")
    for batch in _batches(raw):
        for chat in ledger.add(batch):
            clean.add(chat)
        progress(f"step 2 of 3: checked {len(ledger.faults):,} of {len(ledger.rows):,} traces")


def _batches(chats: Iterable[Chat]) -> Iterator[list[Chat]]:
    batch, size = [], 0
    for chat in chats:
        batch.append(chat)
        size += sum(len(message["content"]) for message in chat.messages)
        if len(batch) == BATCH or size > BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _report(choice: Choice, split: Split, written: Json) -> Json:
    read, kept = len(choice.kept), int(choice.kept.sum())
    sizes = Counter(split.clusters[choice.kept].tolist())
    return {
        "format": output.FORMAT,
        "kind": "curate",
        "read": read,
        "kept": kept,
        "dropped": read - kept,
        "unrated": int((choice.kept & ~choice.rated).sum()),
        "clusters": {"count": len(sizes), "largest": max(sizes.values(), default=0)},
        "reasons": dict(Counter(filter(None, choice.reasons)).most_common()),
        "funnel": choice.funnel,
        "redactions": dict(sorted(choice.ledger.redactions.items())),
    } | written


def _advise(report: Json, choice: Choice) -> None:
    config, kept = choice.config, report["kept"]
    if not kept:
        log.warning("no conversation is fit for SFT; dropped.jsonl says why")
    elif config.holdout and report["clusters"]["largest"] > kept / 2:
        note = "%d of %d conversations are one cluster of paraphrases, so the test set has %d"
        log.warning(note, report["clusters"]["largest"], kept, report["test"])
    for one in report["recurring"]:
        note = "one %s recurs in %d rows, as at %s, and was replaced; if it is the company's, %s"
        log.warning(note, one["kind"], one["rows"], one["where"], "give it with --public")
    if unlabelled := report["tasks"]["unlabelled"]:
        can_trust = report["unrated"] and config.unrated == "keep"
        hint = "; --unrated trust takes them from unrated replies too" if can_trust else ""
        log.warning("%d tasks offer tools but have no expected_calls%s", unlabelled, hint)
