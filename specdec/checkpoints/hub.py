"""Gets a model's files from the Hugging Face hub, or from what is already downloaded."""

import errno
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from specdec.errors import SpecdecError, first_line

log = logging.getLogger(__name__)


def at_revision(name: str, revision: str | None) -> str:
    """The *source* of a model: its name, with any branch, tag or commit after an @."""
    return f"{name}@{revision}" if revision else name


def download(
    source: str,
    files: list[str],
    is_whole: Callable[[Path], bool],
    check: Callable[[int], None] | None = None,
) -> Path:
    """The folder of one commit. The hub is asked only if files may be missing from it.

    If weights are to be fetched, `check` may first refuse their size in bytes.
    """
    name, _, revision = source.partition("@")
    fetch = partial(hub.snapshot_download, name, allow_patterns=files)
    cached = None
    try:
        folder = Path(fetch(revision=revision or None, local_files_only=True))
        cached = folder if is_whole(folder) else None
    except errors.HFValidationError:
        raise SpecdecError(
            f"{source} is neither a folder nor a hub name like owner/model. Check the path."
        ) from None
    except OSError:
        pass  # it is not downloaded yet, or only in part
    if cached is None:
        sizes = _weight_sizes(name, revision or None, files)
        find = partial(hub.try_to_load_from_cache, name, revision=revision or None)
        if missing := sum(size for file, size in sizes.items() if not isinstance(find(file), str)):
            if check:
                check(sum(sizes.values()))
            log.info("Downloading %s MB of weights from %s.", f"{missing / 1e6:,.0f}", name)
        try:
            return Path(fetch(revision=revision or None))
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            raise SpecdecError(_advice(name, revision, error)) from None
    if not _is_listed(name, cached.name):
        _complete(name, cached, tuple(files))
    return cached


def _weight_sizes(name: str, revision: str | None, patterns: list[str]) -> dict[str, int]:
    """Empty if the hub will not list its files. Fetching them then says why."""
    with suppress(Exception):
        api = hub.HfApi()
        commit = api.model_info(name, revision=revision).sha  # a listing would retry, this does not
        tree = api.list_repo_tree(name, revision=commit, recursive=True)
        sizes = {file.path: file.size for file in tree if isinstance(file, hub.RepoFile)}
        wanted = filter_repo_objects(sizes, allow_patterns=patterns)
        return {file: sizes[file] for file in wanted if file.endswith(".safetensors")}
    return {}


def _is_listed(name: str, commit: str) -> bool:
    """Without a commit's list of files, the hub's client takes any part of it for the whole."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return bool(hub.get_cached_repo_tree(name, revision=commit))
    return False


@cache  # so that a process without a network tries only once
def _complete(name: str, folder: Path, files: tuple[str, ...]) -> None:
    """Fetches what another program left out of this commit, such as the chat template."""
    try:
        hub.snapshot_download(name, allow_patterns=list(files), revision=folder.name)
    except Exception as error:
        if _is_listed(name, folder.name):  # so a file is known to be missing
            raise SpecdecError(_advice(name, folder.name, error)) from None
    if not _is_listed(name, folder.name):
        log.warning("The hub cannot be asked whether the downloaded %s has all its files.", name)


def _advice(name: str, revision: str, error: BaseException) -> str:
    causes = error, error.__cause__
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "and run `hf auth login` with that account."
        )
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
        return f"{name} has no revision {revision}. Correct it, or give target.revision=null."
    statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes}
    if statuses & {401, 403, 404}:
        return (
            f"No folder or hub model is named {name}. "
            "Check the spelling, or run `hf auth login` if it is private."
        )
    if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
        return f"Cannot store {name}: {first_line(error)}. Free some space, or set HF_HOME."
    return (
        f"{name} is no folder, and the hub did not answer ({type(error).__name__}). "
        "Check the network, or the path."
    )
