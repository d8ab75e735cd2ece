"""A drafter's files: finding them, reading them and writing them."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import numpy as np

from specdec.checkpoints.bun import Fold
from specdec.checkpoints.checkpoint import check_whole, fingerprint
from specdec.checkpoints.hub import download
from specdec.errors import SpecdecError, check_integer, first_line
from specdec.learned.head import TOP_CHOICES
from specdec.store.checksums import check_unchanged
from specdec.store.files import replacing, write_json, write_text
from specdec.store.formats import FileFormat
from specdec.store.hashes import digest_of
from specdec.store.kinds import EXPORT_RECORD, FINE_TUNING_RECORD, TRAINING_RECORD
from specdec.store.sources import short_hash
from specdec.target import Target

FINGERPRINT_FORMAT = FileFormat(1)  # the "specdec" section of a trained drafter's config.json
VOCABULARY = "draft_vocab.json"
MASK_EMBEDDING = "mask_embedding.pt"
OUR_RECORDS = TRAINING_RECORD, FINE_TUNING_RECORD, EXPORT_RECORD  # one marks a folder that we wrote
MAX_JSON_BYTES = 64 << 20
TEXT_VOCAB = 1024  # the default, where a vocabulary follows the text
MAX_TEXT_VOCAB = 65536
SAME_MODEL = 0.9  # the cosine that embeddings keep through quantising or fine-tuning


@dataclass(frozen=True)
class Stored:
    """A drafter's checkpoint, as it was found."""

    name: str
    config: dict[str, Any]
    tensors: dict[str, mx.array]  # read from disk when they are evaluated
    vocabulary: list[int] | None = None  # the target's ids that it drafts; by default all
    revision: str = ""  # a hash of samples of its weights
    digest: str = ""  # a hash of every byte of its files
    text_vocab: int = 0  # ids that each sequence may add to `vocabulary`
    fold: Fold | None = None  # the rotation that mlx-bun folded into it, along with its model
    # By a tensor's id: that tensor, and a second handle on its place in the file.
    spares: dict[int, tuple[mx.array, mx.array]] = field(default_factory=dict, repr=False)

    def take(self, name: str) -> mx.array:
        """The tensor. The first time it is a handle that is not kept here, so that its memory is
        freed once it is packed: a large drafter would otherwise be held twice while it loads."""
        tensor = self.tensors[name]
        return self.spares.pop(id(tensor), (tensor, tensor))[1]

    def check_trainable(self) -> None:
        if self.fold:
            raise SpecdecError(
                f"{self.name} was folded by mlx-bun, so it cannot be trained further. "
                "Start from the original model's head."
            )

    @property
    def identity(self) -> str:
        """A hash of its files and of the vocabulary in use."""
        follows = [self.text_vocab] if self.text_vocab else []
        is_known = self.digest or self.vocabulary
        return short_hash([self.digest, self.vocabulary, *follows]) if is_known else ""

    @property
    def is_float32(self) -> bool:
        return all(x.dtype not in (mx.bfloat16, mx.float16) for x in self.tensors.values())

    @property
    def top_choices(self) -> int:
        """How many of the target's best tokens join a vocabulary that follows the text."""
        return TOP_CHOICES if self.text_vocab else 0

    @property
    def scores(self) -> str:
        """Its vocabulary, for a cost key."""
        added = f" and {self.text_vocab}" if self.text_vocab else ""
        return f"{len(self.vocabulary)}{added} ids" if self.vocabulary else "all ids"

    def save(self, folder: Path, tensor_file: str) -> None:
        with replacing(folder / tensor_file) as scratch, scratch.open("wb") as file:
            mx.save_safetensors(file, self.tensors, {"format": "pt"})
        write_json(folder / "config.json", self.config)
        if self.vocabulary is not None:
            follows = {"text_vocab": self.text_vocab} if self.text_vocab else {}
            write_text(folder / VOCABULARY, json.dumps(follows | {"ids": self.vocabulary}) + "\n")


def read_stored(path: str | os.PathLike[str], sidecars: Sequence[str], prefix: str) -> Stored:
    """`path` is a hub name, a folder or a safetensors file.

    In a folder, the first of `sidecars` wins over the other files. With a `prefix`, the drafter
    may lie among a whole model's tensors, and only those under the prefix are read.
    """
    name = os.fspath(path)
    folder = Path(os.path.expanduser(name))
    if not name.strip():
        raise SpecdecError("drafter.path is empty. Give a hub name or a folder.")
    if folder.is_file() or folder.suffix == ".safetensors":
        if folder.suffix != ".safetensors" or not folder.is_file():
            raise SpecdecError(f"{name} is no safetensors file. Give one, or the drafter's folder.")
        folder, files = folder.parent, [folder]
    else:
        folder = folder if folder.is_dir() else _download(name, sidecars, prefix)
        files = _tensor_files(folder, sidecars, prefix)
    if is_ours := any((folder / record).exists() for record in OUR_RECORDS):
        check_unchanged(folder, "Copy it again, or repeat the command that made it.")
    if (folder / MASK_EMBEDDING).exists():
        raise SpecdecError(
            f"{name} has {MASK_EMBEDDING}, a pickle with which vLLM replaces the mask token's "
            "embedding. It cannot be loaded yet."
        )
    tensors = _read_tensors(files, prefix)
    if not tensors:
        raise SpecdecError(
            f"{name} has no {prefix}* tensors. Give drafter.path the original checkpoint or a "
            "sidecar file, or make a drafter with `specdec train`."
            if files
            else f"{name} has no safetensors file, and pickles are never loaded. To convert a .bin "
            'file safely, see "PyTorch files" in docs/drafters.md.'
        )
    config, listed = folder / "config.json", folder / VOCABULARY
    vocabulary, text_vocab = read_vocabulary(listed) if listed.is_file() else (None, 0)
    model_folder = folder.absolute().parent if folder.name == prefix.rstrip(".") else folder
    return Stored(
        name,
        read_json(config) if config.is_file() else {},
        tensors,
        vocabulary,
        fingerprint(config.read_bytes() if config.is_file() else b"", files),
        digest_of([*filter(Path.is_file, (config, listed)), *files]),
        text_vocab,
        Fold.read(model_folder) if prefix and not is_ours else None,
        {id(tensors[k]): (tensors[k], spare) for k, spare in _read_tensors(files, prefix).items()},
    )


def read_architectures(path: str | os.PathLike[str]) -> object:
    """None for a path with no config.json that can be read. Loading it will say why."""
    with suppress(SpecdecError):
        folder = Path(os.path.expanduser(path))
        if not folder.exists():
            folder = download(
                os.fspath(path), ["config.json"], lambda f: (f / "config.json").is_file()
            )
        return read_json(folder / "config.json").get("architectures")
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES >> 20} MB")
        data = json.loads(path.read_bytes())  # detects UTF-16 and a byte-order mark
        if not isinstance(data, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise SpecdecError(f"Cannot read {path}: {first_line(error)}. Check the file.") from error
    return data


def read_vocabulary(path: Path) -> tuple[list[int], int]:
    """Its ids, and its `text_vocab`."""
    fields = read_json(path)
    ids, text_vocab = fields.get("ids"), fields.get("text_vocab", 0)
    check_integer(f"text_vocab in {path}", text_vocab, 0, MAX_TEXT_VOCAB)
    if not isinstance(ids, list) or {type(i) for i in ids} != {int}:
        raise SpecdecError(f'{path} has no list of token ids. Write it as {{"ids": [1, 2, 3]}}.')
    return sorted(set(ids)), text_vocab


def target_fingerprint(target: Target) -> dict[str, Any]:
    """Says which model a drafter is for, in a way that its quantised copies also match."""
    return {
        "format_version": FINGERPRINT_FORMAT.version,
        "target": target.name if not os.path.isdir(target.name) else Path(target.name).name,
        "embedding_sample": embedding_sample(target.embed, target.vocab_size),
    }


def is_made_for(config: dict[str, Any], target: Target) -> bool:
    """Whether the stamp in a drafter's config is of this target."""
    ours = embedding_sample(target.embed, target.vocab_size)
    return are_alike(ours, config["specdec"]["embedding_sample"])


def embedding_sample(embed: Callable[[mx.array], mx.array], vocab_size: int) -> list[float]:
    ids = mx.array([i % vocab_size for i in (300, 1001, 2002, 3003)], mx.int32)
    values = np.asarray(embed(ids)[:, :8].astype(mx.float32), float).ravel()
    return [round(value, 4) for value in values.tolist()]


def are_alike(a: Sequence[float], b: Sequence[float]) -> bool:
    threshold = SAME_MODEL * np.linalg.norm(a) * np.linalg.norm(b)
    return len(a) == len(b) and bool(np.dot(a, b) >= threshold)


def _download(name: str, sidecars: Sequence[str], prefix: str) -> Path:
    """Of a whole model, fetches only the shards that hold the drafter."""

    def is_whole(folder: Path) -> bool:
        files = _tensor_files(folder, sidecars, prefix)
        return all(file.is_file() for file in files) and bool(_read_tensors(files, prefix))

    folder = download(name, ["*.json", MASK_EMBEDDING, *sidecars], is_whole)
    listed = _listed_files(folder, prefix)
    if listed == [] or is_whole(folder):
        return folder
    return download(name, [file.name for file in listed or []] or ["*.safetensors"], is_whole)


def _listed_files(folder: Path, prefix: str) -> list[Path] | None:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return None
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise SpecdecError(f"{index} has no weight_map. Download or copy it again.")
    return sorted({folder / Path(str(file)).name for key, file in places.items() if prefix in key})


def _tensor_files(folder: Path, sidecars: Sequence[str], prefix: str) -> list[Path]:
    present = [folder / name for name in sidecars if (folder / name).is_file()]
    every = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("[!.]*.safetensors"))
    return present[:1] or _listed_files(folder, prefix) or every


def _read_tensors(files: Sequence[Path], prefix: str) -> dict[str, mx.array]:
    tensors: dict[str, Any] = {}
    for file in files:
        check_whole(file)
        tensors |= cast(dict[str, mx.array], mx.load(str(file), format="safetensors"))
    if prefix and "fc.weight" in tensors:  # a sidecar that leaves the prefix out
        return {prefix + name: tensor for name, tensor in tensors.items()}
    return {name[name.index(prefix) :]: t for name, t in tensors.items() if prefix in name}
