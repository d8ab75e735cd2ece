"""The rollback check that the tuned families and the generic path share."""

import numpy as np
from support.tiny import random_tokens

from specdec import Rows


def check_rollback(target, prompt_length, width, passes=1, atol=0.0):
    """Rejects at every position in turn, and compares what follows with a fresh run."""
    prompt, after = random_tokens(prompt_length), random_tokens(10, seed=2)
    for kept in range(width + 1):
        draft, cache = random_tokens(width, seed=10 + kept), target.new_cache()
        target.forward([Rows(cache, prompt)])
        cache.commit()
        for part in np.array_split(draft, passes):  # a drafter leaves several passes pending
            target.forward([Rows(cache, part.tolist())])
        cache.commit(kept)
        assert cache.length == prompt_length + kept

        logits = [target.forward([Rows(cache, part)])[0].logits for part in (after[:1], after[1:])]
        expected = target.logits(prompt + draft[:kept] + after, last=len(after))
        np.testing.assert_allclose(np.vstack(logits), expected, atol=atol, rtol=0)
