"""Checks for options that Azure's SDK accepts, but that Azure would reject late or alter."""

import re

from stemloop.errors import InputError
from stemloop.launchers.config import LaunchConfig

WORD = r"[A-Za-z0-9][-\w]{0,199}"
GROUP = r"/subscriptions/[-0-9a-f]{36}/resourceGroups/[-.()\w]+/providers"
IDENTITY = rf"{GROUP}/Microsoft\.ManagedIdentity/userAssignedIdentities/{WORD}"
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
