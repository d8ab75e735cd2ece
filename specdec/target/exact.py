"""The whole-model check that stands behind `exact=True` on MLX's own kernels."""

import random

import mlx.core as mx

from specdec.errors import SpecdecError
from specdec.target.model import Rows, Target
from specdec.target.network import slices

WIDTHS = (2, 3, 5, 9, 17, 35)


def check_exact(target: Target) -> None:
    """Passes of several widths, beside another sequence, must give single steps' very bits."""
    if not target.network.exact:
        cause = "is an exported graph" if target.graph else "takes the generic path"
        raise SpecdecError(
            f"{target.name} {cause}, and cannot be exact here. Leave target.exact out."
        )
    count = min(sum(WIDTHS), target.context_length)
    tokens = random.Random(0).choices(range(target.vocab_size), k=count)
    cache = target.new_cache()
    steps = [target.prefill(cache, [token], logits=1).logits for token in tokens]
    cache, other = target.new_cache(), target.new_cache()
    for number, part in enumerate(slices(WIDTHS)):
        chain = tokens[part]
        if not chain:
            break
        beside = [Rows(other, tokens[:1])] if number % 2 else []
        wide = target.forward([*beside, Rows(cache, chain)])[-1].logits
        cache.commit()
        other.rollback()
        if not mx.array_equal(wide, mx.concatenate(steps[part]), equal_nan=True):
            raise SpecdecError(
                f"On this machine, {len(chain)} rows of {target.name} differ from single steps "
                "even with padding. Leave target.exact out, and please report `specdec check`'s "
                "output."
            )
