"""Reads the `roofline` section of a cost table."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from specdec.costs.curves import ANY_DRAFTER
from specdec.costs.roofline import (
    Config,
    Decoder,
    Device,
    drafter_prices,
    shared_overhead_ms,
    verify_curves,
)
from specdec.store.formats import Fields
from specdec.text.encodings import read_text
from specdec.text.parsers import parse_json

KEYS = ("model", "bandwidth_gb_s", "tflops", "bits", "overhead_ms", "drafter")
DRAFTER_KEYS = ("model", "layers", "vocabulary", "bits", "parallel", "overhead_ms")
MAX_CONFIG_BYTES = 16 << 20


def estimated_fields(roofline: Any) -> Fields:
    """The fields of the table that it stands for."""
    _check_keys("roofline", roofline, KEYS)
    config, identity = _read_model(roofline["model"])
    device = Device(roofline["bandwidth_gb_s"], roofline["tflops"])
    target = Decoder.of(config, roofline.get("bits", 16), roofline.get("overhead_ms", 0))
    key = identity | vars(device) | {"bits": target.bits, "overhead_ms": target.overhead_ms}
    fields: Fields = {"kind": "estimate", "key": key, "verify_ms": verify_curves(target, device)}
    if (given := roofline.get("drafter")) is None:
        return fields
    _check_keys("roofline.drafter", given, DRAFTER_KEYS)
    if not isinstance(parallel := given.get("parallel", False), bool):
        raise ValueError("parallel must be true or false")
    prices = drafter_prices(_drafter(given, config, target), device, parallel)
    key["drafter_estimated"] = True
    return fields | {name: {ANY_DRAFTER: curve} for name, curve in prices._asdict().items()}


def _drafter(given: dict[str, Any], target_config: Config, target: Decoder) -> Decoder:
    """With no model of its own, it is a head: a few layers of the target's sizes."""
    if "model" in given:
        config = dict(_read_model(given["model"])[0])
    elif "layers" in given:
        config = {**target_config, "layer_types": None}
    else:
        raise ValueError("roofline.drafter needs a model, or the layers of a head")
    for ours, theirs in (("layers", "num_hidden_layers"), ("vocabulary", "vocab_size")):
        config[theirs] = given.get(ours, config.get(theirs))
    drafter = Decoder.of(config, given.get("bits", target.bits), given.get("overhead_ms", 0))
    if "overhead_ms" in given:
        return drafter
    return replace(drafter, overhead_ms=shared_overhead_ms(target, drafter.layers))


def _read_model(model: Any) -> tuple[Config, dict[str, str]]:
    """From a config, its file, its folder or its hub name: the config, and what names the model."""
    identity = {}
    if isinstance(model, str):
        place = Path(model).expanduser()
        identity["model"] = (place.absolute().parent if place.name == "config.json" else place).name
        if not place.exists():
            from specdec.checkpoints.hub import download  # it loads MLX

            place = download(model, ["config.json"], lambda f: (f / "config.json").is_file())
            identity["model_revision"] = place.name
        file = place if place.is_file() else place / "config.json"
        if not file.is_file():
            raise ValueError(f"{model} has no config.json")
        model = parse_json(read_text(file, MAX_CONFIG_BYTES))
    if not isinstance(model, dict):
        raise ValueError("a roofline's model must be a hub name, a folder or a config")
    return model.get("text_config") or model, identity


def _check_keys(name: str, section: Any, known: Collection[str]) -> None:
    if not isinstance(section, dict):
        raise ValueError(f"{name} must be a mapping, with keys among {', '.join(known)}")
    if unknown := section.keys() - known:
        raise ValueError(f"{name} has the unknown key {min(map(str, unknown))!r}")
