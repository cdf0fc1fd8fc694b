"""What the command jobs of Azure ML and Foundry share: checks, the command line, and states."""

import re
import secrets
import shlex
from datetime import UTC, datetime

from stemloop.errors import InputError
from stemloop.launchers.azure.validation import check_options, matches
from stemloop.launchers.spec import JobSpec, JobState, JobStatus

SECRET = r"https://[-a-z0-9]{3,24}\.vault\.azure\.net/secrets/[-a-z0-9]+(/[0-9a-f]{32})?"
SHARED_MEMORY = "16g"  # the default is too small for NCCL and for Ray's object store
STATES: dict[str, JobState] = {"Completed": "succeeded", "Failed": "failed", "Canceled": "stopped"}
STATES |= dict.fromkeys(("Running", "Finalizing", "CancelRequested", "NotResponding"), "running")
VARIABLES = {
    # By default a node caches file attributes on the mount, and misses later changes.
    "DATASET_MOUNT_ATTRIBUTE_CACHE_TTL": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONUNBUFFERED": "1",
}


def check_job(spec: JobSpec) -> None:
    check_options(job := spec.job)
    if job.command == "serve":
        raise InputError(
            "nothing outside can reach a server in an Azure job: use `stemloop deploy azureml` to "
            "serve a model, or launch `serve --train` on ray, kuberay or kubeflow"
        )
    if job.start_from == spec.name:
        raise InputError("job.start_from names this job; to resume it, just launch it again")
    for name in spec.files:
        if re.search(r"[\\\0-\x1f\x7f\ud800-\udfff]|\.(/|$)", name):
            raise InputError(
                f"blob storage would change the name {name!r}: rename it, without a backslash, "
                "a control character or a last dot"
            )
    for name, where in job.secrets.items():
        if not matches(SECRET, where):  # not shown, since it may be the secret itself
            raise InputError(
                f"job.secrets.{name} must name a secret in Key Vault, "
                "as https://VAULT.vault.azure.net/secrets/NAME"
            )
    if job.secrets and not job.identity:
        raise InputError("job.secrets needs job.identity: a managed identity that may read them")


def attempt_id() -> str:
    """A suffix for a job's name, since Azure accepts each name only once."""
    return f"{datetime.now(UTC):%Y%m%d%H%M%S}{secrets.randbelow(10**4):04}"


def parse_status(state: str | None, detail: str = "") -> JobStatus:
    """Translate Azure's state. One that we don't know counts as pending."""
    return JobStatus(STATES.get(state or "", "pending"), ": ".join(filter(None, [state, detail])))


def has_ended(state: str | None) -> bool:
    return parse_status(state).ended


def check_not_running(name: str, states: dict[str, str | None]) -> None:
    """Refuse to launch while an attempt is running. A run's lock does not work across nodes."""
    for attempt, state in states.items():
        if not has_ended(state):
            raise InputError(
                f"{attempt} is still {state} and writes to the same run: "
                f"wait for it, stop it (`stemloop jobs stop {name}` where it was launched, or in "
                "the portal), or choose another --name"
            )


def shell_command(spec: JobSpec, links: str | None = None, ray: bool = False) -> str:
    """The shell command. It uses the job's inputs bundle, base, start and outputs run, model."""
    words = ["python", "-m", "stemloop.launchers.azure.node", "--out", "${{outputs.run}}"]
    words += ["--trained", "${{outputs.model}}"]
    words += ["--base", "${{inputs.base}}"] if spec.model else []
    words += ["--start", "${{inputs.start}}"] if spec.job.start_from else []
    words += ["--links", links] if links else []
    words += ["--ray"] if ray else []
    for name, where in spec.job.secrets.items():
        words += ["--secret", f"{name}={where}"]
    out = f"{links}/out" if links else "${{outputs.run}}"
    return " ".join(map(_quote, [*words, "--", *spec.command("${{inputs.bundle}}", out)]))


def _quote(word: str) -> str:
    """Azure may replace a ${{placeholder}} with a $variable, so that needs double quotes."""
    return f'"{word}"' if re.fullmatch(r"\$\{\{[.\w]+\}\}", word) else shlex.quote(word)
