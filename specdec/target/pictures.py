"""The images and videos that a prompt may hold."""

import io
import os
import urllib.request
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import xxhash
from PIL import Image, ImageOps

from specdec.errors import SpecdecError, first_line

MOST_BYTES, MOST_PIXELS = 64 << 20, 50_000_000  # of one image
MOST_FRAMES = 64  # in one prompt, images included
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
PLACE = "\ufffc"  # stands for a picture in a message's text

Source = Path | bytes | Image.Image


@dataclass(frozen=True, eq=False)
class Picture:
    """An image, or a video's frames. Files are read when they are needed."""

    kind: Literal["image", "video"]
    frames: tuple[Source, ...]

    @classmethod
    def of(cls, given: Any, kind: str = "image", folder: Path = Path()) -> "Picture":
        """`given` is a file, its bytes, a data URL or a PIL image, or a list of a video's."""
        if isinstance(given, Picture):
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
            if isinstance(frame, Image.Image):
                data = f"{frame.size}".encode() + _decoded(frame).tobytes()
            else:
                data = _read(frame)
            digest.update(xxhash.xxh3_128_digest(data))
        return digest.hexdigest()

    def open(self) -> list[Image.Image]:
        return list(map(_decoded, self.frames))


def read_content(
    content: object, spare: list[Picture], folder: Path = Path()
) -> tuple[str, list[Picture]] | None:
    """A message's text, with a PLACE for each of its pictures. None if it holds anything else.

    A part that only marks where a picture goes takes the first of `spare`.
    """
    if not isinstance(content, list):
        return (content, []) if isinstance(content, str) else None
    texts: list[str | None] = []
    pictures = []
    for part in content:
        if not isinstance(part, Mapping):
            return None
        kind = str(part.get("type")).removeprefix("input_").removesuffix("_url")
        if kind in ("image", "video"):
            keys = (key for key in (kind, f"{kind}_url", "url", "path") if key in part)
            if (given := part.get(next(keys, kind))) is None and not spare:
                raise SpecdecError(f"A message marks a place for its {kind}, but none is given.")
            pictures.append(spare.pop(0) if given is None else Picture.of(given, kind, folder))
            texts.append(None)
        elif isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            return None
    if not pictures:
        return "".join(filter(None, texts)), []
    return "".join(PLACE if t is None else t.replace(PLACE, "") for t in texts), pictures


def add_pictures(message: dict[str, Any], pictures: Sequence[Picture]) -> None:
    """Puts the pictures at the start of the message, in place."""
    if pictures:
        earlier = message.get("pictures", [])
        text = message["content"] if earlier else message["content"].replace(PLACE, "")
        message |= {"content": PLACE * len(pictures) + text, "pictures": [*pictures, *earlier]}


def _source(given: Any, folder: Path) -> Source:
    if isinstance(given, Mapping):  # as in OpenAI's messages, or in the hub's data sets
        given = given.get("bytes") or given.get("url") or given.get("path")
    if isinstance(given, bytes | Image.Image):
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
            data = file.read(MOST_BYTES + 1)
    else:
        data = source
    if len(data) > MOST_BYTES:
        raise SpecdecError(f"{_name(source)} is over {MOST_BYTES >> 20} MB. Make it smaller.")
    return data


def _decoded(source: Source) -> Image.Image:
    """Upright and in RGB, on white where it is transparent."""
    too_large = f"{_name(source)} has over {MOST_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore"):  # of a size that is refused here anyway
            if isinstance(source, Image.Image):
                image = source
            else:
                image = Image.open(io.BytesIO(_read(source)), formats=FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise SpecdecError(too_large)
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = image.point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")
    except SpecdecError:
        raise
    except Image.DecompressionBombError:
        raise SpecdecError(too_large) from None
    except Exception as error:  # a decoder can raise anything
        cause = "" if isinstance(error, Image.UnidentifiedImageError) else f" ({first_line(error)})"
        raise SpecdecError(
            f"{_name(source)} is damaged, or no image{cause}. Save it again as PNG or JPEG."
        ) from error


def _name(source: Source) -> str:
    return str(source) if isinstance(source, Path) else "An image"
