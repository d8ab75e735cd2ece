import mlx.core as mx

import specdec


class Focal(specdec.Loss):
    def __init__(self, power):
        self.power = power

    def __call__(self, logits, teacher):
        missed = 1 - mx.stop_gradient(teacher.acceptance(logits))
        return missed**self.power * teacher.kl(logits)  # a value for each row
