"""What a job is on both Azure ML and Foundry: its files, its command and its states."""

import re
import secrets
import shlex
from datetime import UTC, datetime
from pathlib import Path

from stemloop.errors import InputError
from stemloop.launchers import local_models
from stemloop.launchers.azure.blobs import Files
from stemloop.launchers.spec import JobSpec, JobStatus

SHARED_MEMORY = "16g"  # a container's own is too little for NCCL and for Ray's store
VARIABLES = {
    # By default a node never sees a change to a file that it has looked at on the mount.
    "DATASET_MOUNT_ATTRIBUTE_CACHE_TTL": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONUNBUFFERED": "1",
}


def stamp() -> str:
    """Tells one attempt from the next, since a job's name can be used only once."""
    return f"{datetime.now(UTC):%Y%m%d%H%M%S}{secrets.randbelow(10**4):04}"


def status_of(state: str | None, detail: str = "") -> JobStatus:
    """Any state that we don't know is taken to lie ahead of the end."""
    detail = ": ".join(filter(None, [state, detail]))
    match state:
        case "Completed":
            return JobStatus("succeeded", detail)
        case "Failed":
            return JobStatus("failed", detail)
        case "Canceled":
            return JobStatus("stopped", detail)
        case "Running" | "Finalizing" | "CancelRequested" | "NotResponding":
            return JobStatus("running", detail)
    return JobStatus("pending", detail)


def has_ended(state: str | None) -> bool:
    return status_of(state).ended


def check_alone(name: str, states: dict[str, str | None]) -> None:
    """A lock on the mount holds on one machine only, so the run can't guard itself."""
    for attempt, state in states.items():
        if not has_ended(state):
            raise InputError(
                f"{attempt} is still {state} and writes to the same run: "
                f"wait for it, stop it (`stemloop jobs stop {name}` where it was launched, or in "
                "the portal), or choose another --name"
            )


def model_files(folder: Path) -> Files:
    return {path.name: path for path in local_models.model_files(folder)}


def command(spec: JobSpec, links: str | None = None, ray: bool = False) -> str:
    """A shell line, for inputs named bundle, base and start, and outputs named run and model."""
    words = ["python", "-m", "stemloop.launchers.azure.node", "--out", "${{outputs.run}}"]
    words += ["--trained", "${{outputs.model}}"]
    words += ["--base", "${{inputs.base}}"] if spec.model else []
    words += ["--start", "${{inputs.start}}"] if spec.job.start_from else []
    words += ["--links", links] if links else []
    words += ["--ray"] if ray else []
    for name, where in spec.job.secrets.items():
        words += ["--secret", f"{name}={where}"]
    out = f"{links}/out" if links else "${{outputs.run}}"
    return " ".join(map(_quoted, [*words, "--", *spec.command("${{inputs.bundle}}", out)]))


def _quoted(word: str) -> str:
    """Azure puts in a placeholder's path, or a variable that holds it, before the shell runs."""
    return f'"{word}"' if re.fullmatch(r"\$\{\{[.\w]+\}\}", word) else shlex.quote(word)
