"""Reporting progress to Kubeflow Trainer, if its TrainJobStatus feature gate is on."""

import functools
import logging
import math
import os
import ssl
import time
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from stemloop.errors import first_line
from stemloop.records import Json

log = logging.getLogger("stemloop")

VARIABLES = [f"KUBEFLOW_TRAINER_SERVER_{part}" for part in ("URL", "TOKEN", "CA_CERT")]
INTERVAL = 5.0  # seconds between posts, as in Trainer's own SDK


def report_progress(step: int, steps: int, metrics: dict[str, float]) -> None:
    """Post progress for `kubectl get trainjob`. Call it on one rank. It never raises or blocks."""
    url, token, ca_file = (os.environ.get(name) for name in VARIABLES)
    if url and token and ca_file:
        try:
            _reporter(url, token, ca_file).report(step, steps, metrics)
        except Exception as error:
            log.debug("progress was not reported: %s", first_line(error))


class _Reporter:
    def __init__(self, url: str, token: str, ca_file: str) -> None:
        self.url, self.token, self.ca_file = url, Path(token), ca_file
        self._first: tuple[int, float] | None = None
        self._sent = -math.inf
        self._sender = ThreadPoolExecutor(1)  # keeps posts in order, and finishes them at exit
        self._post: Future[None] | None = None
        self._warned = False

    def report(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        now = time.monotonic()
        self._first = first_step, started = self._first or (step, now)
        if step < steps and (now - self._sent < INTERVAL or (self._post and not self._post.done())):
            return
        shown = [
            {"name": name, "value": f"{value:.6g}"}
            for name, value in metrics.items()
            if math.isfinite(value)
        ]
        status: Json = {
            "progressPercentage": min(100, 100 * step // max(steps, 1)),
            "metrics": shown,
            "lastUpdatedTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        if step > first_step:
            step_seconds = (now - started) / (step - first_step)
            status["estimatedRemainingSeconds"] = round(step_seconds * max(steps - step, 0))
        self._sent, self._post = now, self._sender.submit(self._send, status)

    def _send(self, status: Json) -> None:
        import httpx2

        try:
            httpx2.post(
                self.url,
                json={"trainerStatus": status},
                headers={"Authorization": f"Bearer {self.token.read_text().strip()}"},  # it rotates
                verify=ssl.create_default_context(cafile=self.ca_file),
                timeout=INTERVAL,
                trust_env=False,
            ).raise_for_status()
        except Exception as error:
            if not self._warned:
                log.warning("Trainer did not take the progress report: %s", first_line(error))
            self._warned = True


_reporter = functools.cache(_Reporter)
