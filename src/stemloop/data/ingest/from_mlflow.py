"""Pulling an experiment's traces, with their assessments, from an MLflow server."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from stemloop.data.ingest.pull_cache import Page
from stemloop.errors import InputError, StemloopError, first_line, require
from stemloop.records import Json
from stemloop.utils.secrets import redact, scrub

PAGE_SIZE = 200
THREADS = 8


class MlflowFeed:
    def __init__(self, experiment: str, uri: str | None) -> None:
        if not (uri := uri or os.environ.get("MLFLOW_TRACKING_URI")):
            raise InputError("name the MLflow server: pass --mlflow-uri or set MLFLOW_TRACKING_URI")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")  # its own 7 take minutes
        self.mlflow = require("mlflow", "mlflow", "pulling from MLflow")
        self.server = redact(uri).rstrip("/")
        with self._translate_errors():
            self.client = self.mlflow.MlflowClient(uri)
            found = self.client.get_experiment_by_name(experiment)
            if found is None and experiment.isdigit():
                found = self.client.get_experiment(experiment)
        if found is None:
            raise InputError(f"{self.server} has no experiment {experiment!r}")
        self.experiment = found.experiment_id
        self.name = f"mlflow:{found.name} at {self.server}"

    def pages(self, start: float, end: float) -> Iterator[Page]:
        time = "trace.timestamp_ms"
        search = {
            "locations": [self.experiment],
            "filter_string": f"{time} >= {int(start * 1000)} and {time} <= {int(end * 1000)}",
            "order_by": ["timestamp_ms ASC"],
            "max_results": PAGE_SIZE,
            # With spans, a search silently omits any trace whose spans it fails to fetch.
            "include_spans": False,
        }
        token = None
        with self._translate_errors(), ThreadPoolExecutor(THREADS) as pool:
            while True:
                found = self.client.search_traces(**search, page_token=token)
                infos = [trace.info for trace in found]
                traces = zip(infos, pool.map(self._fetch, infos), strict=True)
                if infos:
                    yield Page({i.trace_id: t for i, t in traces}, infos[-1].request_time / 1000)
                if not (token := found.token):
                    yield Page({}, end)
                    return

    def _fetch(self, info: Any) -> Json:
        errors = self.mlflow.exceptions
        try:
            trace = self.client.get_trace(info.trace_id, display=False).to_dict()
        except errors.MlflowException as error:
            gone = error.error_code in ("NOT_FOUND", "RESOURCE_DOES_NOT_EXIST")
            if not gone and not isinstance(error, errors.MlflowTraceDataException):
                raise
            return {"info": {"trace_id": info.trace_id}, "data": None, "error": first_line(error)}
        # The rest of the info comes in no fixed order, which would make each pull look new.
        whole, session = trace["info"], "mlflow.trace.session"
        kept = {
            "trace_id": info.trace_id,
            "trace_metadata": {session: whole.get("trace_metadata", {}).get(session)},
            "assessments": sorted(whole.get("assessments", []), key=lambda a: a["assessment_id"]),
        }
        return {"info": kept, "data": trace["data"]}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (self.mlflow.exceptions.MlflowException, OSError) as error:
            missing = getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST"
            message = f"can't pull from {self.server}: {scrub(first_line(error))}"
            raise (InputError if missing else StemloopError)(message) from error
