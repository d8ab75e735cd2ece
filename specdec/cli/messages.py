"""Words an error as one line that names its cause and the fix."""

import difflib
import errno
import sys

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from specdec.cli.arguments import option_names
from specdec.cli.terminal import visible
from specdec.errors import SpecdecError, first_line
from specdec.options.schema import CLASS_GROUPS, is_read_by


def fail(message: str, status: int = 1) -> int:
    print(visible(f"specdec: {' '.join(message.splitlines())}"), file=sys.stderr)
    return status


def describe(error: Exception, command: str) -> str | None:
    """The one-line message for bad input, or None for a bug, which keeps its traceback."""
    if cause := _lack_of_space(error):
        return f"{first_line(cause)}. Free some space, and give the same command again."
    if isinstance(error, SpecdecError):
        return str(error)
    if isinstance(error, HydraException | OmegaConfBaseException):
        return explain(error, command)
    if isinstance(error, yaml.YAMLError):
        return f"Fix the config's YAML: {first_line(error)}"
    if isinstance(error, OSError):
        return f"{first_line(error)}. Check the path, its permissions and the free space."
    if type(error).__module__.startswith("submitit"):
        return (
            f"The launcher failed: {first_line(error)} See .submitit in the sweep's folder. "
            "The same command resumes the jobs."
        )
    return None


def _lack_of_space(error: BaseException | None) -> OSError | None:
    """A library that fails to write may then fail to clean up, and raise something else."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return None


def explain(error: BaseException, command: str) -> str:
    if isinstance(error, MissingConfigException):
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if group == "hydra/launcher" and name.startswith("submitit"):
            return "Slurm needs hydra-submitit-launcher. Install it, or specdec's extra `slurm`."
        if error.options:
            return f"Unknown {group} {name!r}. Choose one of: {', '.join(error.options)}."
    if isinstance(error.__cause__, OmegaConfBaseException):  # Hydra could not apply an override
        error = error.__cause__
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} has no value. Give one, as {error.full_key}=VALUE."
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        if isinstance(error, KeyError | AttributeError):
            return _unknown_option(error.full_key, command)
        return f"Bad value for {error.full_key}: {str(error).splitlines()[0]}. See --help."
    return f"Bad options: {first_line(error)}"


def _unknown_option(name: str, command: str) -> str:
    def closeness(other: str) -> float:
        likeness = difflib.SequenceMatcher(None, other, name).ratio()
        return likeness + 0.1 * is_read_by(other, command) + (other == name)

    close = difflib.get_close_matches(name, option_names(), cutoff=0.5)
    close = sorted(close, key=closeness, reverse=True)[:1]
    group = name.partition(".")[0]
    hint = f" For a class of your own, write +{name}=." if group in CLASS_GROUPS else ""
    if close == [name]:
        return f"The chosen {group} has no option {name!r}. Choose another with {group}=NAME.{hint}"
    advice = f"Did you mean {close[0]!r}?" if close else f"See `specdec {command} --help`."
    return f"Unknown option {name!r}. {advice}{hint}"
