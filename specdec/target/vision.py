"""A checkpoint's image processor and vision tower, which mlx-vlm supplies."""

import importlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.chat.encoding import PromptTooLong
from specdec.chat.images import MAX_FRAMES, Image
from specdec.chat.markers import drop_breaks
from specdec.chat.media import Media, MediaTokens
from specdec.checkpoints.bun import FOLD
from specdec.checkpoints.checkpoint import Checkpoint
from specdec.errors import SpecdecError, first_line
from specdec.kernels import Kernels
from specdec.kernels.native import NativeKernels
from specdec.kernels.schedules import apply_cached
from specdec.target.tower import on_kernels

log = logging.getLogger(__name__)

# The towers, by model_type. Their language models attend causally to an image's rows, as ours do.
FOR_IMAGES = ("idefics3", "smolvlm")
FOR_VIDEOS_TOO = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")


class Vision:
    """Nothing is loaded before the first image."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels | None = None, quantised: bool = False
    ) -> None:
        self._checkpoint, self._kernels, self._quantised = checkpoint, kernels, quantised

    def encode(self, text: str, images: list[Image], context_length: int) -> MediaTokens:
        """`text` is the chat as its template writes it, with a marker for each image."""
        self._check(images)
        row_counts: list[int] = []
        for image in images if len(images) > 1 else ():  # in turn, since pixels take much memory
            row_counts.append(len(self._tokens(self._marker(image), [image])[1]))
            if sum(row_counts) >= context_length:
                raise PromptTooLong(f"{sum(row_counts):,} tokens of images or more", context_length)
        tokens, rows = self._tokens(text, images)
        if not len(rows) or len(rows) < sum(row_counts):
            raise SpecdecError(
                f"The chat template of {self._checkpoint.name} drops images. Check it."
            )
        return MediaTokens(tokens.tolist(), Media(text, images, rows, row_counts or [len(rows)]))

    def look(self, media: Media) -> None:
        """Runs the tower, and leaves its results in `media`."""
        if media.seen_by is self:
            return
        self._check(media.images)
        started = perf_counter()
        inputs = self._inputs(media.text, media.images)  # again, since pixels take much memory
        arrays = {k: mx.array(v) for k, v in inputs.items() if isinstance(v, np.ndarray | mx.array)}
        arrays.pop("attention_mask", None)
        with self._failing("vision tower"):
            embedded = self._model.get_input_embeddings(**arrays)
            rows = mx.array(media.rows)
            deeper = getattr(embedded, "deepstack_visual_embeds", None)
            states = [embedded.inputs_embeds[0, rows], *([] if deeper is None else deeper)]
            media.states = mx.concatenate(states, axis=1)
            if self._own_kernels:
                self._own_kernels.lower([media.states])
            mx.eval(media.states)
        if (positions := getattr(embedded, "position_ids", None)) is not None:
            media.positions = np.asarray(positions).reshape(3, -1).T
        media.seen_by = self
        log.info(
            "The vision tower took %.1f s, which no other figure includes.",
            perf_counter() - started,
        )

    def _check(self, images: Sequence[Image]) -> None:
        config, kinds = self._checkpoint.read_config(), {image.kind for image in images}
        able = FOR_VIDEOS_TOO if "video" in kinds else FOR_IMAGES + FOR_VIDEOS_TOO
        if config.get("model_type") not in able or not config.get("vision_config"):
            raise SpecdecError(
                f"{self._checkpoint.name} takes no {max(kinds)}s here. Use a model of one of these "
                f"types: {', '.join(able)}."
            )
        if (self._checkpoint.folder / FOLD).exists():
            raise SpecdecError(
                f"{self._checkpoint.name} was folded by mlx-bun, and takes no {max(kinds)}s here. "
                "Use the original model."
            )
        if len(kinds) > 1:
            raise SpecdecError("A prompt has both images and videos. Give one kind.")
        if sum(len(image.frames) for image in images) > MAX_FRAMES:
            raise SpecdecError(f"A prompt has over {MAX_FRAMES} images or frames. Give fewer.")

    def _marker(self, image: Image) -> str:
        with self._failing("image processor"):
            token = self._checkpoint.read_config()[f"{image.kind}_token_id"]
            return str(self._processor.tokenizer.convert_ids_to_tokens(token))

    def _tokens(self, text: str, images: Sequence[Image]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and the placeholders' positions among them."""
        tokens = np.asarray(self._inputs(text, images)["input_ids"])[0]
        config = self._checkpoint.read_config()
        ids = [config[key] for key in ("image_token_id", "video_token_id") if key in config]
        return tokens, np.flatnonzero(np.isin(tokens, ids))

    def _inputs(self, text: str, images: Sequence[Image]) -> Any:
        opened = [image.open() for image in images]
        with self._failing("image processor"):
            if images[0].kind == "image":
                given: dict[str, Any] = {"images": [image for (image,) in opened]}
            else:  # each (frames, channels, height, width)
                given = {"videos": [np.array(frames).transpose(0, 3, 1, 2) for frames in opened]}
            return self._processor(text=[text], add_special_tokens=False, **given)

    @cached_property
    def _processor(self) -> Any:
        utils = _mlx_vlm()
        utils.get_model_and_args(self._checkpoint.read_config())  # registers its processor
        processor = utils.load_processor(self._checkpoint.folder, False, trust_remote_code=False)
        drop_breaks(processor.tokenizer.backend_tokenizer)
        return processor

    @cached_property
    def _model(self) -> Any:
        """mlx-vlm's whole model, loaded lazily. Of its text model, only the embedding is read."""
        model = _mlx_vlm().load_model(self._checkpoint.folder, lazy=True, trust_remote_code=False)
        if mx.default_device() == mx.cpu:  # where MLX is slow in any other type
            model.set_dtype(mx.float32)
        if kernels := self._own_kernels:
            for name, part in model.children().items():
                if name != "language_model":
                    model[name] = on_kernels(part, kernels, self._quantised)
        return model

    @cached_property
    def _own_kernels(self) -> NativeKernels | None:
        """A pool runs one product at a time, so on the target's each would stall a server."""
        if not (self._kernels and self._kernels.native):
            return None
        kernels = NativeKernels(self._kernels.name, self._kernels.threads)
        apply_cached(kernels)
        return kernels

    @contextmanager
    def _failing(self, part: str) -> Iterator[None]:
        try:
            yield
        except SpecdecError:
            raise
        except Exception as error:  # another library's code, on a user's files
            raise SpecdecError(
                f"The {part} of {self._checkpoint.name} failed ({first_line(error)}). "
                "Check that the checkpoint has one."
            ) from error


def _mlx_vlm() -> Any:
    try:
        return importlib.import_module("mlx_vlm.utils")
    except ImportError as error:
        raise SpecdecError(
            f'Images need mlx-vlm ({first_line(error)}). In the checkout: pip install ".[vision]"'
        ) from error
