"""Starting Ray so that it talks to nothing outside this machine."""

from pathlib import Path

from stemloop.model.config import UNREPORTED


def telemetry_off_env(home: Path) -> dict[str, str]:
    """For the process that starts a head. `home` is a scratch folder.

    Even with usage statistics off, a head asks three clouds' metadata addresses where it runs,
    unless its HOME holds a cluster config.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        **UNREPORTED,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which binds to loopback, on Linux too
    }
