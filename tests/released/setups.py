"""Seeded ways to decode, whose tokens and rounds are in a release's stored/tokens.json."""

import shutil
from runpy import run_path

from released.home import counters
from released.releases import V0_1, V0_2
from support.architectures import GENERIC, TUNED
from support.assistant_cases import write_assistant
from support.tiny import LETTERS, LLAMA, random_tokens, write_checkpoint, write_tokenizer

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
    "mtp": lambda small: drafters.MtpDrafter(V0_1.stored / "mtp", weights="f32"),
    "dflash": lambda small: drafters.DFlashDrafter(V0_1.stored / "dflash", weights="f32"),
    "dflash2": lambda small: drafters.DFlash2Drafter(V0_1.stored / "dflash2", weights="f32"),
    "eagle3": lambda small: drafters.Eagle3Drafter(V0_2.stored / "eagle3", weights="f32"),
    "dspark": lambda small: drafters.DSparkDrafter(V0_2.stored / "dspark", weights="f32"),
    "suffix": lambda small: drafters.SuffixDrafter(),
    "recycling": lambda small: drafters.RecyclingDrafter(),
    "skip": lambda small: drafters.SkipDrafter(layers=[1]),
    "vocab": lambda small: drafters.ModelDrafter(small, weights="f32", draft_vocab=32),
    "translated": lambda small: drafters.ModelDrafter(_retokenised(small), weights="f32"),
    "assistant": lambda small: drafters.AssistantDrafter(
        write_assistant(small.with_name("assistant"), "plain")
    ),
}
GATES = {
    "fixed": lambda: specdec.FixedGate(3),
    "tree": lambda: specdec.FixedGate(3, nodes=10, beam=2),
    "threshold": lambda: specdec.ThresholdGate(threshold=0.15),
    "heuristic": lambda: specdec.HeuristicGate(first=3),
    "reference": lambda: specdec.ReferenceGate(),
    "cost": lambda: specdec.CostGate(memory=0),
    "beam": lambda: specdec.CostGate(beam=2, memory=0),
    "bandit": lambda: specdec.BanditGate(),
}
WARM = {"temperature": 0.8}
SAMPLING = {
    "greedy": {},
    "penalised": {"repetition_penalty": 1.3},
    "sampled": WARM,
    "filtered": WARM | {"top_k": 12, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2},
    **{rule: WARM | {"accept": rule, "top_k": 20} for rule in ("ratio", "block", "typical")},
    "top3": WARM | {"accept": run_path(V0_2.examples / "top.py")["TopThree"]()},
    "regex": {"regex": "[a-p]{40}"},
}

# Each is: family, drafter, gate, sampling, and how many prompts. Several go two at a time.
_FIRST_DRAFTERS = "ngram model clipped mix enough synthetic mtp dflash dflash2"
_FIRST_GATES = "tree threshold heuristic reference cost"
_FIRST_SAMPLING = "penalised sampled filtered ratio block typical"
SETUPS = {}
SETUPS[V0_1.version] = [
    *(f"llama plain fixed {how} 1" for how in ("greedy", "penalised", "sampled", "filtered")),
    *(f"llama {drafter} fixed greedy 1" for drafter in _FIRST_DRAFTERS.split()),
    *(f"llama model {gate} greedy 1" for gate in _FIRST_GATES.split()),
    *(f"llama model fixed {how} 1" for how in _FIRST_SAMPLING.split()),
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
SETUPS[V0_2.version] = [
    "llama suffix fixed greedy 3",
    "llama suffix cost sampled 1",
    "llama recycling tree greedy 1",
    "llama recycling cost sampled 3",
    "llama skip fixed greedy 1",
    "llama skip tree sampled 1",
    "llama eagle3 fixed greedy 1",
    "llama eagle3 tree sampled 1",
    "llama eagle3 cost block 1",
    "llama dspark fixed greedy 1",
    "llama dspark cost sampled 1",
    "llama dflash tree greedy 1",
    "llama dflash2 tree sampled 1",
    "llama vocab tree greedy 1",
    "llama vocab fixed ratio 1",
    "llama translated fixed greedy 1",
    "llama translated fixed ratio 1",
    "llama mix cost greedy 1",
    "llama mix tree filtered 3",
    "llama enough cost sampled 1",
    "llama model beam greedy 1",
    "llama model bandit greedy 3",
    "llama model cost greedy 3",
    "llama model fixed top3 1",
    "llama model tree regex 1",
    "gemma4 assistant fixed sampled 1",
    "qwen3_5 model tree greedy 1",
    "qwen3_5 model tree sampled 3",
]


def _parts(small):
    return [DRAFTERS["ngram"](small), DRAFTERS["model"](small)]


def _retokenised(small):
    """The small model, with two letters swapped in its tokenizer."""
    folder = shutil.copytree(small, small.with_name("retokenised"), dirs_exist_ok=True)
    write_tokenizer(folder, LETTERS.replace("78", "87"))
    return folder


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
        "costs": specdec.CostTable.load(V0_1.examples / "costs_1.yaml"),
        "max_tokens": 24,
        "seed": seed,
    }
    if len(prompts) == 1:
        results = [specdec.generate(target, prompts[0], **options)]
    else:
        results = specdec.generate_batch(target, prompts, batch_size=2, **options)
    return [{"tokens": result.tokens, "rounds": counters(result.rounds)} for result in results]
