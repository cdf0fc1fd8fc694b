"""Checks for options that Azure's SDK accepts, but that Azure would reject late or alter."""

import re

from stemloop.errors import InputError
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.spec import JobSpec

WORD = r"[A-Za-z0-9][-\w]{0,199}"
GROUP = r"/subscriptions/[-0-9a-f]{36}/resourceGroups/[-.()\w]+/providers"
IDENTITY = rf"{GROUP}/Microsoft\.ManagedIdentity/userAssignedIdentities/{WORD}"
SECRET = r"https://[-a-z0-9]{3,24}\.vault\.azure\.net/secrets/[-a-z0-9]+(/[0-9a-f]{32})?"
RESERVED = r"((LOCAL|NODE)_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|RAY_ADDRESS"


def matches(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE)


def check_options(job: LaunchConfig) -> None:
    """Check the options that jobs and deployments share."""
    if job.identity and not matches(IDENTITY, job.identity):
        raise InputError("job.identity must be a resource id, as `az identity show --query id` has")
    for key in ("storage", "start_from"):
        if (name := getattr(job, key)) and not matches(WORD, name):
            raise InputError(f"job.{key}: {name!r} is not a name; use letters, digits, - and _")
    if not matches(r"[-.\w]{1,100}", job.machine):
        raise InputError(f"job.machine must be a100, h100 or a size's name, not {job.machine!r}")
    job.check_not_reserved(RESERVED, "Azure")
    for name, value in job.variables.items():
        if re.search(r"\$[{($\w]|[\0-\x1f]", value):
            raise InputError(
                f"job.variables.{name} holds ${{...}}, $(...), $NAME, $$ or a control character, "
                "which Azure may rewrite: pass the value in the config, as in env_args"
            )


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
