"""A user's learned drafter, with the parts of `specdec.learned` that the guide only lists."""

import mlx.core as mx

import specdec
from specdec import learned


class NarrowDrafter(specdec.LearnedDrafter):
    """Guesses one token from the anchor alone, through a few dimensions."""

    hits = None  # a list, if a test wants each training step's share of right guesses

    def new_config(self, target):
        return {"rank": target.hidden_size // 16}

    def starting_values(self, weights):
        return {"shift": 0.25}

    def build(self, weights):
        assert isinstance(weights, learned.Weights)
        assert isinstance(weights.config, learned.Settings)
        size, rank = weights.target.hidden_size, weights.config.integer("rank")
        down = weights.projection("down", rank, size)
        up = weights.matrix("up", size, rank)
        assert isinstance(up, learned.Matrix)
        up, shift = weights.kernels.projection([up]), weights.array("shift", size)
        head, embed = weights.head(), weights.target.embed
        assert isinstance(head, learned.Head)
        return lambda tokens: head(up(down(embed(tokens))) + shift), head

    def loss(self, model, batch):
        assert isinstance(batch, learned.Batch)
        logits = model[0](batch.tokens[batch.anchors])
        if self.hits is not None:
            self.hits.append(batch.hits(mx.stop_gradient(logits), batch.anchors).mean())
        return batch.distil(logits, batch.anchors).mean()

    def propose(self, state, width):
        guess, head = self.model
        token, chance = head.draw(guess(state.tokens[-1:]), state, [])
        return specdec.Draft(token, {"confidence": chance})
