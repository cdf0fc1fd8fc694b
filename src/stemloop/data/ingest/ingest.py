"""`ingest`: read logs and traces in any known format, and write one row for each conversation."""

import logging
import math
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from stemloop.chat.json_text import dumps, loads
from stemloop.config_loader import load_config
from stemloop.data.ingest import sources
from stemloop.data.ingest.build_rows import build_rows
from stemloop.data.ingest.config import IngestConfig
from stemloop.data.ingest.database import IngestDatabase
from stemloop.data.ingest.from_azure import azure_feeds
from stemloop.data.ingest.from_mlflow import MlflowFeed
from stemloop.data.ingest.match_feedback import match_feedback
from stemloop.data.ingest.merge_turns import find_conversations
from stemloop.data.ingest.parse_records import ColumnOptions, assemble_fragments, parse_batch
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
from stemloop.utils.parallel import ProcessPool, batched

log = logging.getLogger("stemloop")

Source = str | Path

BATCH_BYTES = 2**20
SERVERS = ("mlflow:", "appinsights:")
CAPTURE_HELP = (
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
    """Read logs and traces from files, folders or servers, and write each conversation to `out`.

    Successive requests are merged into conversations, and feedback is attached to its reply.
    Records that can't be read go to a `.set-aside.jsonl` file next to `out`, each with its reason.
    Returns a summary of what was read.
    """
    with show_progress() as status, translate_errors():
        lists = (one if isinstance(one, list | tuple) else [one] for one in inputs)
        all_inputs = [source for group in lists for source in group]
        is_object = not isinstance(options.get("credential"), str | None)
        credential = options.pop("credential") if is_object else None
        overrides = options | ({"sources": all_inputs} if all_inputs else {})
        settings = load_config(IngestConfig, config, overrides)
        try:
            # With no name, SQLite unlinks the file at once, so even a kill leaves nothing behind.
            with closing(sqlite3.connect("")) as db, ProcessPool() as workers:
                ingestion = _Ingestion(settings, IngestDatabase(db), workers, status)
                return ingestion.run(credential or settings.credential)
        except sqlite3.OperationalError as error:
            raise StemloopError(
                f"can't keep the records on disk ({error}); free some space, "
                "or set SQLITE_TMPDIR to a folder with room for the input"
            ) from error


def _is_ingested(row: Json) -> bool:
    """`serve --record` writes the same format, but only `ingest` records a row's source."""
    return "trace_format" in row and {"format", "source"} <= set(row["meta"])


@dataclass
class _Ingestion:
    """One run. Workers parse records and build rows, and everything in between is in SQLite."""

    config: IngestConfig
    database: IngestDatabase
    workers: ProcessPool
    status: Callable[[str], None]

    def __post_init__(self) -> None:
        config = self.config
        if not config.sources:
            raise InputError("name a source: a file, a folder, - or a server (see --help)")
        self.out, self.now = files.check_jsonl_path(config.out), time.time()
        self.set_aside_file = self.out.with_suffix(sources.SET_ASIDE_SUFFIX)
        self.since, self.until = self._parse_time("since", 0), self._parse_time("until", math.inf)
        if self.since >= min(self.until, self.now) and config.since:
            raise InputError("since must be in the past, and earlier than until")
        self.summary = IngestSummary()
        self.missing_columns = set(config.fields.values())
        self.other_fields: Counter[str] = Counter()

    def run(self, credential: Any) -> Json:
        database, inputs = self.database, self.config.sources
        servers = list(dict.fromkeys(name for name in inputs if name.startswith(SERVERS)))
        paths = sources.list_files([name for name in inputs if name not in servers], self.out)
        with outputs.claim(self.out, paths, outputs.every_row(_is_ingested)) as access:
            is_set_aside = outputs.every_row(lambda row: "set_aside_format" in row)
            outputs.check_replaceable(self.set_aside_file, paths, is_set_aside)
            access &= outputs.access_of(inputs)

            # 1. Parse each record into chats, feedback, or fragments such as spans.
            pulled = self._pull(servers, credential) if servers else None
            self._parse((path, batch) for path in paths for batch in sources.read_source(path))
            for column in sorted(self.missing_columns):
                raise InputError(f"--field: no row has a column named {column!r}")

            # 2. Assemble the fragments into chats.
            groups = batched(database.fragments(), BATCH_BYTES, lambda g: sum(map(len, g.bodies)))
            for parsed in self.workers.map(assemble_fragments, groups):
                database.add(parsed)
            database.drop_earlier_output()

            # 3. Match feedback to replies.
            match_feedback(database)

            # 4 and 5. Merge successive requests into conversations, and write their rows.
            files.write_text(self.out, self._output_lines(), access)
            if database.reasons:
                files.write_text(self.set_aside_file, database.set_aside_lines(), access)
            else:
                self.set_aside_file.unlink(missing_ok=True)
        return self._report(pulled)

    def _parse_time(self, option: str, default: float) -> float:
        if (text := getattr(self.config, option)) is None:
            return default
        if (seconds := times.parse_time_or_age(text, self.now)) is None:
            examples = "2026-01-31, 2026-01-31T09:00Z or 7d"
            raise InputError(f"{option}: give a time such as {examples}; got {text!r}")
        return seconds

    def _pull(self, servers: list[str], credential: Any) -> int:
        """Update the local copy of the servers' records and parse it. Returns how many are new."""
        if (overlap := times.parse_duration(text := self.config.overlap)) is None:
            raise InputError(f"overlap: give a length such as 30m or 2d; got {text!r}")
        feeds: list[Feed] = []
        for kind, _, target in (server.partition(":") for server in servers):
            if kind == "mlflow":
                feeds.append(MlflowFeed(target, self.config.mlflow_uri))
            else:
                feeds += azure_feeds(target, credential, self.config.azure_endpoint)
        new = 0
        with open_pull_cache(self.out.with_suffix(".pulled.sqlite")) as cache:
            for feed in feeds:
                self.status(f"pulling {feed.name}")
                new += cache.pull(feed, self.since, min(self.until, self.now), overlap)
                self._parse((feed.name, batch) for batch in batch_records(cache.records(feed)))
        return new

    def _parse(self, batches: Iterable[tuple[str, Batch]]) -> None:
        columns = ColumnOptions(self.config.fields, self.config.feedback)
        for parsed in self.workers.map(partial(parse_batch, columns), batches):
            self.missing_columns -= parsed.found_columns
            add_counts(self.other_fields, parsed.other_fields)
            before = self.database.read
            self.database.add(parsed)
            if self.database.read // 100_000 > before // 100_000:
                self.status(f"read {self.database.read:,} records")

    def _output_lines(self) -> Iterator[str]:
        """Raises at the end if there is no conversation, which leaves an earlier output intact."""
        config, used_ids = self.config, Counter[int]()
        time_range = (self.since, self.until) if config.since or config.until else None
        build = partial(build_rows, time_range, config.feedback)
        conversations = find_conversations(self.database)
        batches = batched(conversations, BATCH_BYTES, lambda steps: sum(len(s.body) for s in steps))
        for rows in self.workers.map(build, batches):
            self.database.set_aside(rows.aside)
            self.summary.add(rows.summary)
            yield b"".join(_with_unique_id(*line, used_ids) + b"\n" for line in rows.lines).decode()
        if not self.summary.formats:
            raise InputError(self._explain_empty())
        if config.feedback and not self.summary.counts["named"]:
            raise InputError(f"no conversation has a score named {config.feedback!r}")

    def _explain_empty(self) -> str:
        reasons, outside = self.database.reasons, self.summary.counts["outside_range"]
        start = f"no conversation in {', '.join(self.config.sources)[:200]}"
        if outside:
            return f"{start} lies in the range of time; {outside} lie outside it"
        if not reasons:
            return f"{start}: it holds no spans or rows"
        if reasons["no_content"]:
            return f"{start}: its model calls were traced without their messages. {CAPTURE_HELP}"
        reason, count = reasons.most_common(1)[0]
        more = f" (and {count - 1} more like it)" if count > 1 else ""
        return f"{start}: {self.database.examples[reason]}{more}"

    def _report(self, pulled: int | None) -> Json:
        summary, reasons = self.summary, self.database.reasons
        if reasons["no_content"]:
            log.warning("%d calls have no captured text. %s", reasons["no_content"], CAPTURE_HELP)
        if unread := summary.counts["unread_ratings"]:
            note = "%d replies will not be learned, since their ratings can't be read. %s"
            log.warning(note, unread, summary.unread)
        return {
            "out": str(self.out),
            "read": self.database.read,
            "conversations": summary.formats.total(),
            "formats": dict(summary.formats.most_common()),
            "with_feedback": summary.counts["with_feedback"],
            "outside_range": summary.counts["outside_range"],
            "set_aside": reasons.total(),
            "reasons": dict(reasons.most_common()),
            "set_aside_file": str(self.set_aside_file) if reasons else None,
            "pulled": pulled,
            "causes": self.database.examples,
            "found": summary.totals() | {"other_fields": dict(self.other_fields.most_common())},
            "example": summary.preview(),
        }


def _with_unique_id(row_id: str, line: bytes, used: Counter[int]) -> bytes:
    """Add ~2, ~3 and so on to a repeated id. `used` holds hashes, to save memory."""
    name = row_id
    while count := used[hash(name)]:
        used[hash(name)] += 1
        name += f"~{count + 1}"
    used[hash(name)] = 1
    return line if name == row_id else dumps(loads(line) | {"id": name})
