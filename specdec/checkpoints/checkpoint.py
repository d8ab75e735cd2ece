"""Finds a checkpoint, checks its files, and opens it with mlx-lm."""

import glob
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import mlx.nn as nn
import safetensors
from mlx_lm import utils as mlx_lm_utils

from specdec.chat.template import find_template
from specdec.checkpoints.architecture import GRAPH, Architecture
from specdec.checkpoints.bun import FOLD, open_trellis_model, trellis_entries
from specdec.checkpoints.compat import load_model
from specdec.checkpoints.hub import at_revision, download
from specdec.checkpoints.saved_model import MARK, REPAIR, Record
from specdec.checkpoints.weight_files import UNINDEXED, read_index, read_tensors, weight_files
from specdec.errors import SpecdecError, first_line
from specdec.store.files import replacing
from specdec.store.hashes import digest_of
from specdec.store.kinds import QUANTIZE_RECORD

LOCAL = "local-"  # begins the revision of a folder
ROTATION = "rotation.safetensors"
DECODERS = ["decoder.ncnn.*", "decoder.mlpackage/*"]  # the files of an exported graph
# No Python and no pickles: a checkpoint is data.
FILES = ["*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja", *DECODERS, ROTATION]
# The files besides the weights that affect a model's answers: configs, tokenizer and templates.
SETTINGS = re.compile(
    r"(.*config|tokenizer.*|tekken|vocab|merges|special_tokens_map|added_tokens|chat_template.*)"
    r"\.(json|txt)|.*\.(jinja|model|tiktoken|index\.json)|rotation\.safetensors|decoder\..*"
    r"|turboquant_fold\.json"
)
# The files that are copied unchanged when a model is quantised or exported.
COPIED = re.compile(
    r"(tokenizer|vocab|merges|special_tokens|added_tokens|(additional_)?chat_template"
    r"|generation_config|processor_config).*\.(json|txt|jinja)|.*\.(model|tiktoken)"
    r"|rotation\.safetensors|turboquant_fold\.json"
)
_tokenizers: ContextVar[dict[tuple[str, str], Any] | None] = ContextVar("tokenizers", default=None)


@contextmanager
def sharing_tokenizers() -> Iterator[None]:
    """Within it, the same files give the same tokenizer, which no one may then change.

    One takes a fifth of a second to open, and a command needs it for its prompts, its target and
    often its drafter.
    """
    token = _tokenizers.set({})
    try:
        yield
    finally:
        _tokenizers.reset(token)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str  # the hub's commit, or a hash of samples of a folder's files

    @property
    def commit(self) -> str | None:
        """None for a model that is not from the hub."""
        return None if self.revision.startswith(LOCAL) else self.folder.name

    @property
    def source(self) -> str:
        """The name by which `find_checkpoint` finds exactly these files again."""
        return at_revision(self.name, self.commit)

    @property
    def is_rotated(self) -> bool:
        return any((self.folder / name).exists() for name in (ROTATION, FOLD))

    @cached_property
    def digest(self) -> str:
        """Changes with any byte of the weights, configs, tokenizer or chat templates."""
        settings = [f for f in self.folder.iterdir() if SETTINGS.fullmatch(f.name) and f.is_file()]
        templates = self.folder.glob("additional_chat_templates/*.jinja")
        settings += filter(Path.is_file, self.folder.glob("decoder.mlpackage/Data/**/*"))
        return digest_of([*sorted(settings), *sorted(templates), *weight_files(self.folder)])

    def read_config(self) -> dict[str, Any]:
        try:
            return dict(mlx_lm_utils.load_config(self.folder))
        except (ValueError, TypeError, AttributeError) as error:
            raise SpecdecError(
                f"The config.json or generation_config.json of {self.name} is damaged "
                f"({first_line(error)}). Copy it again."
            ) from error

    def read_architecture(self) -> Architecture:
        return Architecture(self.name, self.read_config())

    def open_model(self) -> tuple[nn.Module, dict[str, Any]]:
        """mlx-lm's model with its config. No weight is read until it is evaluated."""
        architecture, files = self.read_architecture(), weight_files(self.folder)
        if GRAPH in architecture.config:
            raise SpecdecError(f"{self.name} is an exported graph. Give the original model.")
        record = Record.load(self.folder) if MARK in architecture.config else None
        if record:
            record.check(self.folder)
        for file in files:
            check_whole(file)
        try:
            tensors = read_tensors(self.folder, files)
            load = partial(load_model, self.folder, files, tensors)
            if record:
                model, quantization = record.open_model(partial(load, architecture))
            elif trellis_entries(architecture.config):
                model, quantization = open_trellis_model(architecture, load)
            else:
                model, quantization = load(architecture)
        except SpecdecError:
            raise
        except (Exception, SystemExit) as error:  # a bad config can raise anything
            raise SpecdecError(
                f"mlx-lm cannot load {self.name} ({type(error).__name__}: {first_line(error)}). "
                "Check that config.json and the weights are whole and belong together."
            ) from error
        return model, architecture.config | quantization

    def copy_settings(self, folder: Path) -> list[str]:
        """Copies the COPIED files, which leave out config.json, and returns their names."""
        copied = self._tokenizer_files()
        for name in copied:
            with replacing(folder / name) as scratch:
                shutil.copyfile(self.folder / name, scratch)
        return copied

    def open_tokenizer(self) -> Any:
        if (opened := _tokenizers.get()) is None:
            return self._read_tokenizer()
        files = [self.folder / name for name in self._tokenizer_files()]
        config = self.read_config()
        kind = [config.get("model_type"), config.get("tokenizer_class")]  # these choose its class
        key = digest_of(sorted(files)), str(kind)
        if key not in opened:
            opened[key] = self._read_tokenizer()
        return opened[key]

    def _tokenizer_files(self) -> list[str]:
        files = *self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*.jinja")
        names = [file.relative_to(self.folder).as_posix() for file in files]
        return list(filter(COPIED.fullmatch, names))

    def _read_tokenizer(self) -> Any:
        try:
            tokenizer = mlx_lm_utils.load_tokenizer(self.folder, {"trust_remote_code": False})
            find_template(tokenizer, self.folder)
            return tokenizer
        except Exception as error:
            raise SpecdecError(
                f"Cannot load the tokenizer of {self.name} ({first_line(error)}). "
                "Check that tokenizer.json and config.json are there and whole."
            ) from error


SizeCheck = Callable[[Checkpoint, int], None]


def find_checkpoint(name: str | os.PathLike[str], check: SizeCheck | None = None) -> Checkpoint:
    """`name` is a folder or a hub's source. A model that is downloaded needs no network.

    Before any weights are downloaded, `check` gets the checkpoint without them, and their bytes.
    """
    name = os.fspath(name)
    if not name.strip():
        raise SpecdecError("The model's name is empty. Give a hub name or a folder.")
    folder = Path(os.path.expanduser(name))
    if folder.is_file():
        raise SpecdecError(f"{name} is a file. Give the model's folder, which has config.json.")
    on_hub = not folder.is_dir()
    if on_hub:
        source, name = name, name.partition("@")[0]
        if source != name and os.path.isdir(os.path.expanduser(name)):
            raise SpecdecError(f"{name} is a folder, which has no revisions. Leave that out.")
        folder = _download_model(source, check)
    if not (folder / "config.json").is_file():
        if (folder / QUANTIZE_RECORD).is_file():
            raise SpecdecError(f"{name} is unfinished. Run the same `specdec quantize` again.")
        raise SpecdecError(f"{name} has no config.json. Give the folder of a language model.")
    if not (files := weight_files(folder)):
        if (folder / "training.json").is_file():
            raise SpecdecError(
                f"{name} is a trained drafter, not a language model. "
                "Give it as drafter.path, and name its kind, as in drafter=mtp."
            )
        raise SpecdecError(
            f"{name} has no model*.safetensors. Convert its weights; pickles are never loaded."
        )
    if missing := [file for file in files if not file.is_file()]:
        more = len(missing) - 1
        others = f", as are {more} more of its {len(files)} shards" if more else ""
        is_quantized = (folder / QUANTIZE_RECORD).is_file()
        advice = REPAIR if is_quantized else "Download or copy the model again."
        raise SpecdecError(f"{missing[0]} is missing{others}. {advice}")
    if on_hub:
        return Checkpoint(name, folder, folder.name)
    sampled = fingerprint((folder / "config.json").read_bytes(), files)
    return Checkpoint(name, folder, LOCAL + sampled)


def _download_model(source: str, check: SizeCheck | None) -> Path:
    """Fetches the index first, and then only the weights that it names."""

    def is_whole(folder: Path) -> bool:
        files = weight_files(folder)
        return bool(files) and all(file.is_file() for file in files)

    def check_size(size: int) -> None:
        if check and (folder / "config.json").is_file():
            check(Checkpoint(source.partition("@")[0], folder, folder.name), size)

    folder = download(source, FILES, is_whole)
    if not is_whole(folder) and (listed := sorted(set(read_index(folder).values()))):
        folder = download(source, [*FILES, *map(glob.escape, listed)], is_whole, check_size)
    if not is_whole(folder):  # the hub has no index, or a stale one
        folder = download(source, [*FILES, UNINDEXED], is_whole, check_size)
    return folder


def check_whole(file: Path, advice: str = "Download or copy it again.") -> None:
    try:
        with safetensors.safe_open(file, framework="numpy"):
            pass
    except (safetensors.SafetensorError, OSError) as error:
        raise SpecdecError(
            f"{file} is cut off or damaged ({first_line(error)}). {advice}"
        ) from error


def fingerprint(config: bytes, files: Sequence[Path]) -> str:
    """Hashes the config and samples of the weights, since reading them all would be slow."""
    digest = hashlib.sha256(config)
    for file in files:
        size = file.stat().st_size
        digest.update(str(size).encode())
        with file.open("rb") as stream:
            for part in range(256):
                stream.seek(size * part // 256)
                digest.update(stream.read(1024))
    return digest.hexdigest()[:16]
