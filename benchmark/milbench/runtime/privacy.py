"""The settings that keep Ray and MLflow from contacting anything the user did not ask for."""

import os
import secrets
import site
from pathlib import Path

NO_REPORTING = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def private_ray_environment(home: Path) -> dict[str, str]:
    """For a Ray that listens on loopback only and admits nobody without its fresh token."""
    # Without this file in its HOME, Ray's head asks cloud metadata services where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Loopback traffic must not be sent to a proxy, and RAY_ADDRESS may name someone's cluster.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_ADDRESS", "RAY_AUTH_", "RAY_API_SERVER", "RAY_REDIS"))
    }
    exempt = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1,localhost"]))
    return (
        {"XDG_CACHE_HOME": str(Path.home() / ".cache"), "PYTHONUSERBASE": site.getuserbase()}
        | inherited
        | NO_REPORTING
        | {
            "HOME": str(home),
            "no_proxy": exempt,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, loopback on Linux too
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
    )
