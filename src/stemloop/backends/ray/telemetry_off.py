"""Start Ray so that it contacts nothing outside this machine."""

from pathlib import Path

from stemloop.model.config import RAY_TELEMETRY_OFF


def telemetry_off_env(home: Path) -> dict[str, str]:
    """Return the environment variables for starting a head node. `home` is a scratch folder.

    Even with usage statistics off, a head node queries three clouds' metadata addresses,
    unless its HOME holds a cluster config.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        **RAY_TELEMETRY_OFF,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray bind to loopback, on Linux too
    }
