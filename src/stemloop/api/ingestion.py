"""`ingest`: traces in any format to one row for each conversation."""

import logging
import math
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import orjson

from stemloop.api.console import reporting
from stemloop.api.failures import explained
from stemloop.config.ingestion import IngestConfig
from stemloop.data.ingest import detection, sources
from stemloop.data.ingest.from_azure import azure_feeds
from stemloop.data.ingest.from_mlflow import MlflowFeed
from stemloop.data.ingest.joining import conversations
from stemloop.data.ingest.pulls import Feed, pulled
from stemloop.data.ingest.spool import Spool
from stemloop.errors import InputError, StemloopError, Unreadable
from stemloop.formats import rows, times
from stemloop.formats.parts import MALFORMED
from stemloop.formats.scores import score
from stemloop.records import Json
from stemloop.store import files, outputs
from stemloop.store.rows import MAX_DEPTH
from stemloop.store.settings import resolve
from stemloop.store.stream import Depth
from stemloop.store.tables import plain_name

log = logging.getLogger("stemloop")

Source = str | Path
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
    *sources: Source | Sequence[Source], config: str | Path | None = None, **options: Any
) -> Json:
    """Read traces from files, folders or servers, and write each conversation once to `out`.

    Records that can't be read go to a file beside it, with their reasons. Returns a summary.
    """
    with reporting() as status, explained():
        lists = (given if isinstance(given, list | tuple) else [given] for given in sources)
        named = [source for listed in lists for source in listed]
        is_object = not isinstance(options.get("credential"), str | None)
        signer = options.pop("credential") if is_object else None
        settings = resolve(IngestConfig, config, options | ({"sources": named} if named else {}))
        try:
            with closing(Spool()) as spool:
                return _Ingestion(settings, spool).run(signer or settings.credential, status)
        except sqlite3.OperationalError as error:
            raise StemloopError(
                f"can't keep the records on disk ({error}); free some space, "
                "or set SQLITE_TMPDIR to a folder with room for the input"
            ) from error


def _is_ingested(row: Json) -> bool:
    """A server's recording is in our format too, but only `ingest` notes a row's source."""
    return "trace_format" in row and {"format", "source"} <= set(row["meta"])


class _Ingestion:
    def __init__(self, settings: IngestConfig, spool: Spool) -> None:
        self.settings, self.spool, self.now = settings, spool, time.time()
        if not settings.sources:
            raise InputError("name a source: a file, a folder, - or a server (see --help)")
        self.out = files.jsonl_target(settings.out)
        self.since, self.until = self._moment("since", 0), self._moment("until", math.inf)
        if self.since >= min(self.until, self.now) and settings.since:
            raise InputError("since must be in the past, and earlier than until")
        self.formats: Counter[str] = Counter()
        self.counts = {"with_feedback": 0, "outside_range": 0}
        self.named = 0

    def _moment(self, name: str, default: float) -> float:
        if (text := getattr(self.settings, name)) is None:
            return default
        if (found := times.moment(text, self.now)) is None:
            raise InputError(
                f"{name}: give a time such as 2026-01-31, 2026-01-31T09:00Z or 7d; got {text!r}"
            )
        return found

    def run(self, credential: Any, status: Callable[[str], None]) -> Json:
        named = self.settings.sources
        paths = sources.files_of([s for s in named if not s.startswith(SERVERS)], self.out)
        with outputs.claim(self.out, paths, outputs.every_row(_is_ingested)) as access:
            is_ours = outputs.every_row(lambda row: "set_aside_format" in row)
            outputs.check_replaceable(self.out.with_suffix(sources.SET_ASIDE), paths, is_ours)
            return self._write(paths, access & outputs.access_of(named), credential, status)

    def _write(
        self, paths: list[str], access: int, credential: Any, status: Callable[[str], None]
    ) -> Json:
        spool = self.spool
        servers = list(dict.fromkeys(s for s in self.settings.sources if s.startswith(SERVERS)))
        new = self._pull(servers, credential, status) if servers else None
        for path in paths:
            for record in sources.read(path):
                detection.take(spool, record, path)
                if spool.read % 100_000 == 0 and spool.read:
                    status(f"read {spool.read:,} records")
        detection.assemble(spool)
        files.write_text(self.out, self._lines(), access)
        aside = self.out.with_suffix(sources.SET_ASIDE)
        if spool.reasons:
            files.write_text(aside, spool.aside(), access)
        else:
            aside.unlink(missing_ok=True)
        if spool.reasons["no_content"]:
            log.warning("%d calls have no captured text. %s", spool.reasons["no_content"], CAPTURE)
        return {
            "out": str(self.out),
            "read": spool.read,
            "conversations": self.formats.total(),
            "formats": dict(self.formats.most_common()),
            **self.counts,
            "set_aside": spool.reasons.total(),
            "reasons": dict(spool.reasons.most_common()),
            "set_aside_file": str(aside) if spool.reasons else None,
            "pulled": new,
        }

    def _pull(self, servers: list[str], credential: Any, status: Callable[[str], None]) -> int:
        settings = self.settings
        if (overlap := times.duration(settings.overlap)) is None:
            raise InputError(f"overlap: give a length such as 30m or 2d; got {settings.overlap!r}")
        feeds: list[Feed] = []
        for kind, _, target in (server.partition(":") for server in servers):
            if kind == "mlflow":
                feeds.append(MlflowFeed(target, settings.mlflow_uri))
            else:
                feeds += azure_feeds(target, credential, settings.azure_endpoint)
        new = 0
        with pulled(self.out.with_suffix(".pulled.sqlite")) as kept:
            for feed in feeds:
                status(f"pulling {feed.name}")
                new += kept.pull(feed, self.since, min(self.until, self.now), overlap)
                for record in kept.records(feed):
                    detection.take(self.spool, record, feed.name)
        return new

    def _lines(self) -> Iterable[str]:
        """Fails at the end if there were none, which leaves an earlier output as it is."""
        yield from (orjson.dumps(row).decode() + "\n" for row in self._rows())
        for response, note in self.spool.notes_left():
            error = Unreadable("unpaired", "it scores a response that is in no source")
            self.spool.set_aside(f"response {response}", error, note)
        if not self.formats:
            raise InputError(self._why_none())
        if self.settings.feedback and not self.named:
            raise InputError(f"no conversation has a score named {self.settings.feedback!r}")

    def _rows(self) -> Iterator[Json]:
        depth, used = Depth(MAX_DEPTH), Counter[int]()
        for part, last in conversations(self.spool):
            began = part.time if part.time and part.time >= times.EARLIEST else None
            if began and not (self.since <= (last or began) and began < self.until):
                self.counts["outside_range"] += 1
                continue
            row = rows.row_of(part)
            try:
                rows.check(part)
                if not began and (self.settings.since or self.settings.until):
                    cause = "a range needs its time; write times as 2026-01-31T09:00Z"
                    raise Unreadable("bad_time", cause)
                if not depth.written(row):
                    raise Unreadable("unreadable", f"nested more than {MAX_DEPTH} levels deep")
            except MALFORMED as error:
                self.spool.set_aside(str(part.meta["source"]), error, row)
                continue
            while count := used[hash(row["id"])]:
                used[hash(row["id"])] += 1
                row["id"] += f"~{count + 1}"
            used[hash(row["id"])] = 1
            if (name := self.settings.feedback) and name not in part.scores:
                score(part, name, part.fields.get(name, part.fields.get(plain_name(name))))
            if name in part.scores:
                self.named += 1
                part.scores["feedback"] = part.scores[name]
            self.counts["with_feedback"] += part.scores.get("feedback") is not None
            self.formats[str(part.meta["format"])] += 1
            yield row

    def _why_none(self) -> str:
        spool, outside = self.spool, self.counts["outside_range"]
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
