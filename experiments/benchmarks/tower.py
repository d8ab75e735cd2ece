"""The seconds that a vision tower takes for a square photo, with the image processor's."""

from time import perf_counter

import numpy as np
from PIL import Image

from experiments.benchmarks.common import load, make_parser


def main() -> None:
    parser = make_parser(__doc__, "135M", "q8")
    parser.set_defaults(model="HuggingFaceTB/SmolVLM-256M-Instruct")
    target = load(parser.parse_args())
    noise = np.random.default_rng(0).integers(0, 256, (2048, 2048, 3), np.uint8)
    content = [{"type": "image", "image": Image.fromarray(noise)}]
    for label in ("The first, which loads the tower", "The second"):
        started = perf_counter()
        tokens = target.encode([{"role": "user", "content": content}])
        print(f"{label}: {perf_counter() - started:.1f} s, for {len(tokens):,} tokens", flush=True)


if __name__ == "__main__":
    main()
