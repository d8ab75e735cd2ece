"""Seeded ways to decode, whose tokens and rounds are in stored/tokens.json."""

from released.home import EXAMPLES, STORED, counters
from support.architectures import GENERIC, TUNED
from support.tiny import LLAMA, random_tokens, write_checkpoint

import drafters
import specdec

FAMILIES = {"llama": LLAMA, "mamba": GENERIC["mamba"]} | TUNED
DRAFTERS = {
    "plain": lambda small: None,
    "ngram": lambda small: drafters.NgramDrafter(min_n=1),
    "model": lambda small: drafters.ModelDrafter(small, weights="f32"),
    "clipped": lambda small: drafters.ModelDrafter(small, weights="f32", prompt_tokens=8),
    "mix": lambda small: drafters.MixDrafter(_parts(small)),
    "enough": lambda small: drafters.MixDrafter(_parts(small), enough=0.3),
    "synthetic": lambda small: drafters.SyntheticDrafter(acceptance=0.7),
    "mtp": lambda small: drafters.MtpDrafter(STORED / "mtp", weights="f32"),
    "dflash": lambda small: drafters.DFlashDrafter(STORED / "dflash", weights="f32"),
    "dflash2": lambda small: drafters.DFlash2Drafter(STORED / "dflash2", weights="f32"),
}
GATES = {
    "fixed": lambda: specdec.FixedGate(3),
    "tree": lambda: specdec.FixedGate(3, nodes=10, beam=2),
    "threshold": lambda: specdec.ThresholdGate(threshold=0.15),
    "heuristic": lambda: specdec.HeuristicGate(first=3),
    "reference": lambda: specdec.ReferenceGate(),
    "cost": lambda: specdec.CostGate(),
}
WARM = {"temperature": 0.8}
SAMPLING = {
    "greedy": {},
    "penalised": {"repetition_penalty": 1.3},
    "sampled": WARM,
    "filtered": WARM | {"top_k": 12, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2},
    **{rule: WARM | {"accept": rule, "top_k": 20} for rule in ("ratio", "block", "typical")},
}

# Each is: family, drafter, gate, sampling, and how many prompts. Several go two at a time.
SETUPS = [
    *(f"llama plain fixed {how} 1" for how in ("greedy", "penalised", "sampled", "filtered")),
    *(f"llama {drafter} fixed greedy 1" for drafter in DRAFTERS if drafter != "plain"),
    *(f"llama model {gate} greedy 1" for gate in GATES if gate != "fixed"),
    *(f"llama model fixed {how} 1" for how in SAMPLING if how != "greedy"),
    "llama ngram cost greedy 1",
    "llama ngram fixed ratio 1",
    "llama mix tree filtered 1",
    "llama enough cost greedy 1",
    "llama mtp cost greedy 1",
    "llama mtp tree sampled 1",
    "llama model cost sampled 1",
    "llama model cost block 1",
    "llama model threshold ratio 1",
    "llama plain fixed sampled 3",
    "llama model cost greedy 3",
    "llama model reference sampled 3",
    "llama mix tree filtered 3",
    "llama model fixed block 3",
    "gemma4 model tree greedy 1",
    "gemma4 model fixed filtered 1",
    "qwen3_5 model fixed greedy 1",
    "qwen3_5 model heuristic ratio 1",
    "mamba model fixed sampled 1",
]


def _parts(small):
    return [DRAFTERS["ngram"](small), DRAFTERS["model"](small)]


class Models:
    """Writes and loads each family's target and small model once. `nudge` moves their weights."""

    def __init__(self, folder, kernels, nudge=0.0):
        self._folder, self._kernels, self._nudge, self._made = folder, kernels, nudge, {}

    def __getitem__(self, family):
        if family not in self._made:
            large, small = (
                write_checkpoint(self._folder / family / name, FAMILIES[family], noise=noise)
                for name, noise in [("large", self._nudge), ("small", 0.04 + self._nudge)]
            )
            target = specdec.load_target(large, weights="f32", kernels=self._kernels)
            self._made[family] = target, small
        return self._made[family]


def decode(models, setup, seed):
    family, drafter, gate, sampling, count = setup.split()
    target, small = models[family]
    prompts = [random_tokens(5 + i, 10 * seed + i) * 2 for i in range(int(count))]
    options = SAMPLING[sampling] | {
        "drafter": DRAFTERS[drafter](small),
        "gate": GATES[gate](),
        "costs": specdec.CostTable.load(EXAMPLES / "costs_1.yaml"),
        "max_tokens": 24,
        "seed": seed,
    }
    if len(prompts) == 1:
        results = [specdec.generate(target, prompts[0], **options)]
    else:
        results = specdec.generate_batch(target, prompts, batch_size=2, **options)
    return [{"tokens": result.tokens, "rounds": counters(result.rounds)} for result in results]
