"""What the parity tests share with make_drafter_fixtures.py: seeded inputs, and the fixture files.

A fixture holds a config, the names and shapes of an oracle's tensors, and the oracle's results.
The tensors' values follow from their names, so they need not be stored.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

FIXTURES = Path(__file__).parents[1] / "drafters/fixtures"
EXPORT_FIXTURES = FIXTURES / "exports"
HIDDEN, VOCABULARY, DEPTH, LENGTH, WIDTH, WINDOW = 64, 64, 8, 40, 4, 8
# After the first: a partial accept, a rejection, a skipped round, many skipped rounds (which end
# far past the window), and a whole draft accepted.
ANCHORS = [5, 7, 8, 11, 25, 30]


def seeded(name, *shape):
    """Gains and kernels are random too: their usual ones and zeros would hide a mistake."""
    normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if "norm" in name and len(shape) == 1:
        return (1 + 0.2 * normal).astype(np.float32)
    spread = 0.5 if len(shape) == 1 or "base_kernel" in name else 1.5 / shape[-1] ** 0.5
    return (spread * normal).astype(np.float32)


TOKENS = np.random.RandomState(0).randint(1, VOCABULARY, LENGTH)
EMBEDDING, HEAD = seeded("embedding", VOCABULARY, HIDDEN), seeded("head", VOCABULARY, HIDDEN)
# Numbered as transformers numbers them: the embeddings first, and the last after the final norm.
HIDDEN_STATES = 6 * seeded("states", DEPTH + 1, LENGTH, HIDDEN)
DRAFT_IDS = np.sort(np.random.RandomState(1).permutation(VOCABULARY)[:40])


def tensor(name, shape, less_one=False):
    if name == "d2t":
        return DRAFT_IDS - np.arange(len(DRAFT_IDS))
    if name == "t2d":
        return np.isin(np.arange(VOCABULARY), DRAFT_IDS)
    return seeded(name, *shape) - np.float32(less_one and "norm" in name)


def read_fixture(case):
    """(drafter's kind, config, tensors, the oracle's results)"""
    with safetensors.safe_open(FIXTURES / f"{case}.safetensors", "numpy") as file:
        about = json.loads(file.metadata()["about"])
        results = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    tensors = {n: tensor(n, shape, about["less_one"]) for n, shape in about["shapes"].items()}
    return about["kind"], about["config"], tensors, results


def describe_export(folder):
    """Its config, and for each tensor a sum that any change would move."""
    config = json.loads((folder / "config.json").read_text())
    del config["speculators_config"]["verifier"]["name_or_path"]
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    sums = {
        n: float(np.sum(x * np.cos(np.arange(x.size)).reshape(x.shape))) for n, x in tensors.items()
    }
    return config, sums
