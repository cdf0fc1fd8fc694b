"""`curate`: from traces to SFT data and GRPO tasks."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Unpack

from stemloop.config_loader import load_config
from stemloop.data.curate import write_output as output
from stemloop.data.curate.analyze import Analyzer
from stemloop.data.curate.boilerplate import Boilerplate, collect_requests
from stemloop.data.curate.config import CurateConfig
from stemloop.data.curate.decontaminate import EvalSets, read_eval_set
from stemloop.data.curate.features import FeatureStore
from stemloop.data.curate.filters import configured_min_scores
from stemloop.data.curate.graders import EnvGrader, judge_rows, make_judge
from stemloop.data.curate.pii.earlier_surrogates import EarlierSurrogates
from stemloop.data.curate.pii.presidio import Presidio
from stemloop.data.curate.pii.public import ContactSurvey, contact_values
from stemloop.data.curate.pii.redact import RedactionRules
from stemloop.data.curate.read_input import BatchReader, read_input
from stemloop.data.curate.select_rows import RowSelection
from stemloop.data.curate.select_tasks import TaskSelection
from stemloop.data.curate.split import Split
from stemloop.data.curate.spool import Spool, open_spool, pack_chat
from stemloop.data.curate.write_output import build_report
from stemloop.env_options import object_label
from stemloop.envs.loading import load_env
from stemloop.errors import InputError
from stemloop.formats import originals
from stemloop.formats.json_stream import source_name
from stemloop.options import CurateOptions
from stemloop.records import Json
from stemloop.rollout.scorer import Scorer
from stemloop.runs import outputs
from stemloop.utils import files, secrets
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors
from stemloop.utils.parallel import ProcessPool, usable_cores

log = logging.getLogger("stemloop")

PRESIDIO_WORKERS = 4  # each loads its own spaCy pipeline, which may take a gigabyte


def curate(
    traces: str | Path, *, config: str | Path | None = None, **options: Unpack[CurateOptions]
) -> Json:
    """Check, redact, de-duplicate, filter and split the traces in a file.

    Replaces the folder `out` with SFT data, tasks, preference pairs, every dropped row with its
    reason, and the report, which is also returned.
    """
    with show_progress() as progress, translate_errors(), ExitStack() as stack:
        given = None if isinstance(options.get("env"), str) else options.pop("env", None)
        named = {"env": object_label(given)} if given else {}
        settings, source = load_config(CurateConfig, config, options | named), str(traces)
        out = Path(settings.out).expanduser().resolve()
        inputs = [source, *settings.exclude, settings.data]
        if settings.judge.cache and Path(
            settings.judge.cache
        ).expanduser().resolve().is_relative_to(out):
            raise InputError(f"--out would replace {settings.judge.cache}, the judge's cache")
        access = stack.enter_context(outputs.claim(out, inputs, output.is_curated, folder=True))
        originals.check_originals_file(originals.originals_path(out))
        grader = None
        if settings.env or settings.rewards or settings.data or settings.env_args:
            grader = EnvGrader(stack.enter_context(Scorer(load_env(settings, given), settings)))
        judge = make_judge(settings.judge)
        contact_values(settings.public or ())
        presidio = Presidio(settings.presidio) if settings.presidio else None
        excluded = [chat for file in settings.exclude for chat in read_eval_set(file)]

        scratch = next(folder for folder in out.parents if folder.exists())
        cores = min(usable_cores(), PRESIDIO_WORKERS) if presidio else None
        workers, floors = stack.enter_context(ProcessPool(cores)), configured_min_scores(settings)
        with open_spool(scratch) as raw:
            progress(f"reading {source_name(source)}")
            boilerplate, survey = Boilerplate(), ContactSurvey()
            earlier = EarlierSurrogates(source, settings.data, settings.originals)
            reader = BatchReader(earlier, floors, surveys=settings.redact)
            wrong_replies = read_input(source, reader, workers, raw, boilerplate, survey)
            described = {"name": source_name(source), "sha256": _sha256(source, raw)}
            boilerplate.add(collect_requests(chat.messages for chat in excluded))
            boilerplate.settle()
            rules, public, recurring = None, [], []
            if settings.redact:
                public = survey.public() if settings.public is None else settings.public
                rules = RedactionRules(contact_values(public), survey.usual(), presidio)
                recurring = survey.recurring(rules.public)
            del survey  # frees its counts
            near = settings.paraphrase_similarity
            exclusion = EvalSets(excluded, boilerplate, near, rules) if excluded else None
            examiner = Analyzer(boilerplate, rules, exclusion, wrong_replies, settings)
            ledger = FeatureStore(lambda: stack.enter_context(open_spool(scratch)))
            _examine(raw, examiner, grader, workers, ledger, progress)

        progress("choosing and splitting")
        verdicts = partial(judge_rows, judge, settings, ledger.chats()) if judge else None
        choice = RowSelection(ledger, settings, verdicts)
        split = Split(ledger, settings, choice.kept if choice.kept.any() else choice.prompts)
        chosen = TaskSelection(choice, split.test)
        # Again, since all that may have taken hours.
        outputs.check_replaceable(out, [], output.is_curated)
        with files.atomic_folder(out, access) as folder:
            counts, hashes = output.write_rows(folder, chosen, split, workers)
            output.move_originals(folder, out, counts["originals"])
            report = build_report(chosen, split, counts) | hashes
            report |= {"public": public, "recurring": recurring, "input": described}
            report["config"] = secrets.redact(settings.model_dump(exclude={"out"}))
            files.write_json(folder / "report.json", report)
        _advise(report, settings)
    return report


def _sha256(source: str, spool: Spool) -> str:
    """Of the file or, for a pipe or a data set, of what was read from it."""
    if source != "-" and (path := Path(source).expanduser()).is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    digest = hashlib.sha256()
    for batch in spool:
        digest.update(batch)
    return digest.hexdigest()


def _examine(
    raw: Spool,
    examiner: Analyzer,
    grader: EnvGrader | None,
    workers: ProcessPool,
    ledger: FeatureStore,
    progress: Callable[[str], None],
) -> None:
    progress("checking")
    batches: Iterable[bytes] = raw
    if grader:  # the user's code stays in this process
        batches = (b"".join(map(pack_chat, grader(examiner.checked(batch)))) for batch in raw)
    for done, examined in enumerate(workers.map(examiner, batches), 1):
        ledger.add(examined)
        progress(f"step 2 of 3: checked {ledger.starts[-1]:,} traces, {done / len(raw):.0%}")
    if grader:
        grader.check()


def _advise(report: Json, config: CurateConfig) -> None:
    if not (kept := report["kept"]):
        log.warning("no conversation is fit for SFT; dropped.jsonl says why")
    elif config.holdout and report["clusters"]["largest"] > kept / 2:
        note = "%d of %d conversations are one cluster of paraphrases, so the test set has %d"
        log.warning(note, report["clusters"]["largest"], kept, report["test"])
    for one in report["recurring"]:
        note = "one %s recurs in %d rows, as at %s, and was replaced; if it is the company's, %s"
        log.warning(note, one["kind"], one["rows"], one["where"], "give it with --public")
    if unlabelled := report["tasks"]["unlabelled"]:
        can_trust = report["tasks"]["label_origins"].get("unrated") and config.unrated == "keep"
        hint = "; --unrated trust takes them from unrated replies too" if can_trust else ""
        log.warning("%d tasks offer tools but have no expected_calls%s", unlabelled, hint)
