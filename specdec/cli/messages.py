"""Words an error as one line that names its cause and the fix."""

import sys

import yaml
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from specdec.cli.arguments import explain
from specdec.errors import SpecdecError, first_line


def fail(message: str, status: int = 1) -> int:
    print(f"specdec: {' '.join(message.splitlines())}", file=sys.stderr)
    return status


def describe(error: Exception) -> str | None:
    """None for a bug, which keeps its traceback."""
    if isinstance(error, SpecdecError):
        return str(error)
    if isinstance(error, HydraException | OmegaConfBaseException):
        return explain(error)
    if isinstance(error, yaml.YAMLError):
        return f"Fix the config's YAML: {first_line(error)}"
    if isinstance(error, OSError):
        return f"{first_line(error)}. Check the path, its permissions and the free space."
    if type(error).__module__.startswith("submitit"):
        return f"The launcher failed: {first_line(error)} See .submitit in the sweep's folder."
    return None
