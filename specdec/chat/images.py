"""The images and videos that a prompt may hold."""

import io
import os
import urllib.request
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import PIL.Image
import xxhash
from PIL import ImageOps

from specdec.errors import SpecdecError, first_line

MAX_BYTES, MAX_PIXELS = 64 << 20, 50_000_000  # these limit each image
MAX_FRAMES = 64  # in one prompt, images included
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
PLACE = "\ufffc"  # stands for an image in a message's text
IMAGES_KEY = "pictures"  # where a message keeps its images. Stored prompt hashes hold this word

Source = Path | bytes | PIL.Image.Image


@dataclass(frozen=True, eq=False)
class Image:
    """An image, or a video's frames. Files are read when they are needed."""

    kind: Literal["image", "video"]
    frames: tuple[Source, ...]

    @classmethod
    def of(cls, given: Any, kind: str = "image", folder: Path = Path()) -> "Image":
        """`given` is a file, its bytes, a data URL or a PIL image, or a list of a video's."""
        if isinstance(given, Image):
            return given
        if kind == "image":
            return cls("image", (_source(given, folder),))
        if isinstance(given, str | bytes) or not (isinstance(given, Sequence) and given):
            raise SpecdecError("A video must be a list of its frames. Give each as an image.")
        return cls("video", tuple(_source(frame, folder) for frame in given))

    @cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_128(self.kind.encode())
        for frame in self.frames:
            if isinstance(frame, PIL.Image.Image):
                data = f"{frame.size}".encode() + _decoded(frame).tobytes()
            else:
                data = _read(frame)
            digest.update(xxhash.xxh3_128_digest(data))
        return digest.hexdigest()

    @property
    def pixels(self) -> int:
        return sum(map(_count_pixels, self.frames))

    def open(self) -> list[PIL.Image.Image]:
        return list(map(_decoded, self.frames))


def read_content(
    content: object, spare: list[Image], folder: Path = Path()
) -> tuple[str, list[Image]] | None:
    """A message's text, with a PLACE for each of its images. None if it holds anything else.

    Text parts get a line each. A part that only marks where an image goes takes the first of
    `spare`.
    """
    if not isinstance(content, list):
        return (content, []) if isinstance(content, str) else None
    texts: list[str | None] = []
    images = []
    for part in content:
        if not isinstance(part, Mapping):
            return None
        kind = str(part.get("type")).removeprefix("input_").removesuffix("_url")
        if kind in ("image", "video"):
            keys = (key for key in (kind, f"{kind}_url", "url", "path") if key in part)
            if (given := part.get(next(keys, kind))) is None and not spare:
                raise SpecdecError(f"A message marks a place for its {kind}, but none is given.")
            images.append(spare.pop(0) if given is None else Image.of(given, kind, folder))
            texts.append(None)
        elif isinstance(part.get("text"), str):
            follows_text = bool(texts and texts[-1] and part["text"])
            texts.append("\n" * follows_text + part["text"])
        else:
            return None
    if not images:
        return "".join(filter(None, texts)), []
    return "".join(PLACE if t is None else t.replace(PLACE, "") for t in texts), images


def add_images(message: dict[str, Any], images: Sequence[Image]) -> None:
    """Puts the images at the start of the message, in place."""
    if images:
        earlier = message.get(IMAGES_KEY, [])
        text = message["content"] if earlier else message["content"].replace(PLACE, "")
        message |= {"content": PLACE * len(images) + text, IMAGES_KEY: [*images, *earlier]}


def _source(given: Any, folder: Path) -> Source:
    if isinstance(given, Mapping):  # as in OpenAI's messages, or in the hub's data sets
        given = given.get("bytes") or given.get("url") or given.get("path")
    if isinstance(given, bytes | PIL.Image.Image):
        return given
    if not isinstance(given, str | os.PathLike):
        raise SpecdecError("An image must be a file's path, its bytes, a data URL or a PIL image.")
    if (name := os.fspath(given)).startswith("data:"):
        try:
            return urllib.request.DataHandler().data_open(urllib.request.Request(name)).read()
        except ValueError as error:
            raise SpecdecError("An image's data URL is damaged. Encode it again.") from error
    if "://" in name:
        raise SpecdecError(f"{name[:80]} is never fetched. Download it, and give its file.")
    return folder / os.path.expanduser(name)


def _read(source: Path | bytes) -> bytes:
    if isinstance(source, Path):
        if not os.path.isfile(source):
            raise SpecdecError(f"There is no image file {source}. Check the path.")
        with source.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    else:
        data = source
    if len(data) > MAX_BYTES:
        raise SpecdecError(f"{_name(source)} is over {MAX_BYTES >> 20} MB. Make it smaller.")
    return data


def _decoded(source: Source) -> PIL.Image.Image:
    """Upright and in RGB, on white where it is transparent."""
    with _opened(source) as image:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = image.point(lambda value: value / 257)
        if image.has_transparency_data:
            white = PIL.Image.new("RGBA", image.size, "white")
            image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def _count_pixels(source: Source) -> int:
    with _opened(source) as image:
        return image.width * image.height


@contextmanager
def _opened(source: Source) -> Iterator[PIL.Image.Image]:
    """Reads only the header. Any error in the block is put down to the image."""
    too_large = f"{_name(source)} has over {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of sizes that we refuse
            if isinstance(source, PIL.Image.Image):
                image = source
            else:
                image = PIL.Image.open(io.BytesIO(_read(source)), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise SpecdecError(too_large)
            yield image
    except SpecdecError:
        raise
    except PIL.Image.DecompressionBombError:
        raise SpecdecError(too_large) from None
    except Exception as error:  # a decoder can raise anything
        cause = "" if isinstance(error, PIL.UnidentifiedImageError) else f" ({first_line(error)})"
        raise SpecdecError(
            f"{_name(source)} is damaged, or no image{cause}. Save it again as PNG or JPEG."
        ) from error


def _name(source: Source) -> str:
    return str(source) if isinstance(source, Path) else "An image"
