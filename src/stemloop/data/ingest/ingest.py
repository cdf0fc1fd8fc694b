"""`ingest`: traces in any format to one row for each conversation."""

import logging
import math
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

from stemloop.chat.json_text import dumps, loads
from stemloop.config_loader import load_config
from stemloop.data.ingest import parse_records as detection
from stemloop.data.ingest import sources
from stemloop.data.ingest.build_rows import RowOptions, build_rows
from stemloop.data.ingest.config import IngestConfig
from stemloop.data.ingest.database import IngestDatabase
from stemloop.data.ingest.from_azure import azure_feeds
from stemloop.data.ingest.from_mlflow import MlflowFeed
from stemloop.data.ingest.match_feedback import match_feedback
from stemloop.data.ingest.merge_turns import find_conversations
from stemloop.data.ingest.pull_cache import Feed, open_pull_cache
from stemloop.data.ingest.summary import IngestSummary, add_counts
from stemloop.errors import InputError, StemloopError
from stemloop.formats import times
from stemloop.formats.json_stream import Batch, batch_records
from stemloop.options import IngestOptions
from stemloop.records import Json
from stemloop.runs import outputs
from stemloop.utils import files
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors
from stemloop.utils.parallel import ProcessPool

log = logging.getLogger("stemloop")

Source = str | Path
Item = TypeVar("Item")

BATCH_BYTES = 2**20
SERVERS = ("mlflow:", "appinsights:")
CAPTURE = (
    "Turn capture on in the application: OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true "
    "(SPAN_ONLY with OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental) for OpenTelemetry; "
    "for Foundry, the same =true with AZURE_EXPERIMENTAL_ENABLE_GENAI_TRACING=true, or "
    "AZURE_TRACING_GEN_AI_CONTENT_RECORDING_ENABLED=true in its older SDKs; "
    "TRACELOOP_TRACE_CONTENT=true for OpenLLMetry; for OpenInference, unset OPENINFERENCE_HIDE_*. "
    "If messages are logged as events, ingest the logs too"
)


def ingest(
    *inputs: Source | Sequence[Source],
    config: str | Path | None = None,
    **options: Unpack[IngestOptions],
) -> Json:
    """Read traces from files, folders or servers, and write each conversation once to `out`.

    Records that can't be read go to a file beside it, with their reasons. Returns a summary.
    """
    with show_progress() as status, translate_errors():
        lists = (given if isinstance(given, list | tuple) else [given] for given in inputs)
        named = [source for listed in lists for source in listed]
        is_object = not isinstance(options.get("credential"), str | None)
        signer = options.pop("credential") if is_object else None
        settings = load_config(
            IngestConfig, config, options | ({"sources": named} if named else {})
        )
        try:
            with closing(IngestDatabase()) as spool, ProcessPool() as workers:
                ingestion = _Ingestion(settings, spool, workers)
                return ingestion.run(signer or settings.credential, status)
        except sqlite3.OperationalError as error:
            raise StemloopError(
                f"can't keep the records on disk ({error}); free some space, "
                "or set SQLITE_TMPDIR to a folder with room for the input"
            ) from error


def _is_ingested(row: Json) -> bool:
    """A server's recording is in our format too, but only `ingest` notes a row's source."""
    return "trace_format" in row and {"format", "source"} <= set(row["meta"])


class _Ingestion:
    def __init__(self, settings: IngestConfig, spool: IngestDatabase, workers: ProcessPool) -> None:
        self.settings, self.spool, self.workers, self.now = settings, spool, workers, time.time()
        if not settings.sources:
            raise InputError("name a source: a file, a folder, - or a server (see --help)")
        self.out = files.check_jsonl_path(settings.out)
        self.since, self.until = self._moment("since", 0), self._moment("until", math.inf)
        if self.since >= min(self.until, self.now) and settings.since:
            raise InputError("since must be in the past, and earlier than until")
        self.overview = IngestSummary()
        self.renamed: set[str] = set()
        self.unread_fields: Counter[str] = Counter()

    def _moment(self, name: str, default: float) -> float:
        if (text := getattr(self.settings, name)) is None:
            return default
        if (found := times.parse_time_or_age(text, self.now)) is None:
            raise InputError(
                f"{name}: give a time such as 2026-01-31, 2026-01-31T09:00Z or 7d; got {text!r}"
            )
        return found

    def run(self, credential: Any, status: Callable[[str], None]) -> Json:
        named = self.settings.sources
        paths = sources.list_files([s for s in named if not s.startswith(SERVERS)], self.out)
        with outputs.claim(self.out, paths, outputs.every_row(_is_ingested)) as access:
            is_ours = outputs.every_row(lambda row: "set_aside_format" in row)
            outputs.check_replaceable(
                self.out.with_suffix(sources.SET_ASIDE_SUFFIX), paths, is_ours
            )
            return self._write(paths, access & outputs.access_of(named), credential, status)

    def _write(
        self, paths: list[str], access: int, credential: Any, status: Callable[[str], None]
    ) -> Json:
        spool = self.spool
        servers = list(dict.fromkeys(s for s in self.settings.sources if s.startswith(SERVERS)))
        new = self._pull(servers, credential, status) if servers else None
        self._stage(
            ((path, batch) for path in paths for batch in sources.read_source(path)), status
        )
        for column in sorted(set(self.settings.fields.values()) - self.renamed):
            raise InputError(f"--field: no row has a column named {column!r}")
        groups = _batched(spool.groups(), lambda group: sum(map(len, group[3])))
        for staged in self.workers.map(detection.assemble_fragments, groups):
            spool.add(staged)
        spool.drop_earlier_output()
        match_feedback(spool)
        files.write_text(self.out, self._lines(), access)
        aside = self.out.with_suffix(sources.SET_ASIDE_SUFFIX)
        if spool.reasons:
            files.write_text(aside, spool.aside(), access)
        else:
            aside.unlink(missing_ok=True)
        if spool.reasons["no_content"]:
            log.warning("%d calls have no captured text. %s", spool.reasons["no_content"], CAPTURE)
        overview = self.overview
        if unread := overview.counts["unread_ratings"]:
            note = "%d replies are not to be learned, since their ratings can't be read. %s"
            log.warning(note, unread, overview.unread)
        return {
            "out": str(self.out),
            "read": spool.read,
            "conversations": overview.formats.total(),
            "formats": dict(overview.formats.most_common()),
            "with_feedback": overview.counts["with_feedback"],
            "outside_range": overview.counts["outside_range"],
            "set_aside": spool.reasons.total(),
            "reasons": dict(spool.reasons.most_common()),
            "set_aside_file": str(aside) if spool.reasons else None,
            "pulled": new,
            "causes": spool.examples,
            "found": overview.found() | {"other_fields": dict(self.unread_fields.most_common())},
            "example": overview.shown(),
        }

    def _stage(self, batches: Iterable[tuple[str, Batch]], status: Callable[[str], None]) -> None:
        spool, columns = (
            self.spool,
            detection.ColumnOptions(self.settings.fields, self.settings.feedback),
        )
        for staged in self.workers.map(partial(detection.parse_batch, columns), batches):
            self.renamed |= staged.renamed
            add_counts(self.unread_fields, staged.unread_fields)
            before = spool.read
            spool.add(staged)
            if spool.read // 100_000 > before // 100_000:
                status(f"read {spool.read:,} records")

    def _pull(self, servers: list[str], credential: Any, status: Callable[[str], None]) -> int:
        settings = self.settings
        if (overlap := times.parse_duration(settings.overlap)) is None:
            raise InputError(f"overlap: give a length such as 30m or 2d; got {settings.overlap!r}")
        feeds: list[Feed] = []
        for kind, _, target in (server.partition(":") for server in servers):
            if kind == "mlflow":
                feeds.append(MlflowFeed(target, settings.mlflow_uri))
            else:
                feeds += azure_feeds(target, credential, settings.azure_endpoint)
        new = 0
        with open_pull_cache(self.out.with_suffix(".pulled.sqlite")) as kept:
            for feed in feeds:
                status(f"pulling {feed.name}")
                new += kept.pull(feed, self.since, min(self.until, self.now), overlap)
                self._stage(((feed.name, own) for own in batch_records(kept.records(feed))), status)
        return new

    def _lines(self) -> Iterable[str]:
        """Fails at the end if there were none, which leaves an earlier output as it is."""
        settings, used = self.settings, Counter[int]()
        span = (self.since, self.until) if settings.since or settings.until else None
        work = partial(build_rows, RowOptions(span, settings.feedback))
        steps = _batched(find_conversations(self.spool), lambda own: sum(len(s.body) for s in own))
        for done in self.workers.map(work, steps):
            self.spool.set_aside(done.aside)
            self.overview.add(done.overview)
            yield b"".join(_with_unique_id(*line, used) + b"\n" for line in done.lines).decode()
        if not self.overview.formats:
            raise InputError(self._why_none())
        if settings.feedback and not self.overview.counts["named"]:
            raise InputError(f"no conversation has a score named {settings.feedback!r}")

    def _why_none(self) -> str:
        spool, outside = self.spool, self.overview.counts["outside_range"]
        start = f"no conversation in {', '.join(self.settings.sources)[:200]}"
        if outside:
            return f"{start} lies in the range of time; {outside} lie outside it"
        if not spool.reasons:
            return f"{start}: it holds no spans or rows"
        if spool.reasons["no_content"]:
            return f"{start}: its model calls were traced without their messages. {CAPTURE}"
        reason, count = spool.reasons.most_common(1)[0]
        more = f" (and {count - 1} more like it)" if count > 1 else ""
        return f"{start}: {spool.examples[reason]}{more}"


def _batched(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _with_unique_id(given: str, line: bytes, used: Counter[int]) -> bytes:
    name = given
    while count := used[hash(name)]:
        used[hash(name)] += 1
        name += f"~{count + 1}"
    used[hash(name)] = 1
    return line if name == given else dumps(loads(line) | {"id": name})
