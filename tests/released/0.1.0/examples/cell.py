import mlx.core as mx

import specdec


class CellDrafter(specdec.LearnedDrafter):
    taps = ("final",)

    def build(self, weights):
        size, embed = weights.target.hidden_size, weights.target.embed
        from_state = weights.tap_projection("state", size, self.taps)
        from_token = weights.projection("token", size, size, start=8.0)
        out = weights.projection("out", size, size, start=0.1)

        def step(state, token):
            mixed = from_token(embed(token), from_state({"final": state}))
            return out(mx.maximum(mixed, 0))

        return step, weights.head()

    def loss(self, model, batch):
        (step, head), rows = model, batch.anchors
        guess = step(batch.tap("final", rows - 1), batch.tokens[rows])
        drift = mx.abs(guess - batch.tap("final", rows)).mean()  # so that it can feed itself
        return batch.distil(head(guess), rows).mean() + drift

    def start(self, context):
        return {"context": context}

    def commit(self, state, tokens, taps):
        state["hidden"] = taps["final"][-1:]

    def propose(self, state, width):
        (step, head), context = self.model, state["context"]
        hidden, token, tokens, confidence = state["hidden"], context.tokens[-1:], [], []
        for _ in range(width):
            hidden = step(hidden, token)
            token, chance = head.draw(head(hidden), context, tokens)
            tokens.append(token)
            confidence.append(chance)
        return specdec.Draft(mx.concatenate(tokens), {"confidence": mx.concatenate(confidence)})
