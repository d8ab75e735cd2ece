import numpy as np


class NoRepeats(specdec.Constraint):
    def __init__(self, vocab_size):
        self.vocab_size, self.tokens = vocab_size, []

    def mask(self):
        allowed = np.ones(self.vocab_size, bool)
        allowed[self.tokens] = False
        return allowed

    def advance(self, token):
        self.tokens.append(token)

    def rollback(self, count):
        del self.tokens[-count:]


rule = NoRepeats(target.vocab_size)
print(specdec.generate(target, "Name ten colours.", constraint=rule, max_tokens=32).text)
