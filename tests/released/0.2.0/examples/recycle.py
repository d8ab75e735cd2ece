import specdec


class RecycleDrafter(specdec.Drafter):
    def __init__(self):
        self.successor = {}  # on self, since it lasts from one prompt to the next

    def on_verify(self, state, verification):
        best = verification.logits.argmax(axis=-1).tolist()
        self.successor.update(zip(verification.tokens, best, strict=True))

    def propose(self, state, width):
        tokens = [state.tokens[-1]]
        while len(tokens) <= width and tokens[-1] in self.successor:
            tokens.append(self.successor[tokens[-1]])
        return specdec.Draft(tokens[1:])

    def state_dict(self):
        return {"successor": self.successor}

    def load_state_dict(self, saved):
        self.successor = saved["successor"]
