"""Each release has a folder here, with its docs' new examples and the files that its jobs wrote."""

from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
LARGE, TARGET, SMALL = (f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("1.7B", "360M", "135M"))


@dataclass(frozen=True)
class Release:
    version: str
    copy: str  # where a user's working folder has `stored`, which saved configs name
    jobs: dict[str, str]  # by its folder in `stored`, the command that made each

    def __str__(self):
        return self.version

    @property
    def examples(self):
        return HERE / self.version / "examples"

    @property
    def stored(self):
        return HERE / self.version / "stored"

    def commands(self, page):
        """The command lines of a page of the docs, less any that an earlier release had."""
        return (self.examples / f"{page}.sh").read_text().replace("\\\n", "").splitlines()

    def command(self, job):
        return f"specdec {self.jobs[job]} output_dir={self.copy}/{job}"


_ON = f"target.path={TARGET}"
_FEW = f"{_ON} data.path=few.jsonl max_tokens=16"
_TRAIN = f"train {_ON} data.path=prompts.jsonl max_tokens=24 train.answers=shared train.epochs=30"
_TRAIN += " train.batch_tokens=128"
_BLOCK = "drafter.recipe.layers=1 drafter.recipe.intermediate_size=64 drafter.recipe.taps=[1]"
_BLOCK += " train.weights=q4"

_IN_EVERY_RELEASE = {
    "unfinished-training": f"train {_FEW} drafter=none drafter._target_=narrow.NarrowDrafter "
    "train.epochs=6 train.batch_tokens=32 train.checkpoint_seconds=0 train.weights=f32",
    "run": f"run {_FEW} drafter=ngram +drafter@also.mtp=mtp also.mtp.path=stored/mtp",
    "trace": f"trace {_FEW} drafter=mtp drafter.path=stored/mtp data.limit=3",
    "generate": f"generate {_ON} drafter=model drafter.weights=f32 gate=fixed prompt=abc "
    "max_tokens=16",
    "check": f"check {_FEW} drafter=synthetic costs=written.yaml",
}
_SAMPLED_STREAKS = "gate._target_=streak.StreakGate sampling.temperature=0.3 seed=3"

V0_1 = Release(
    "0.1.0",
    "stored",
    {
        "mtp": f"{_TRAIN} drafter=mtp train.vocabulary=null",
        "dflash": f"{_TRAIN} drafter=dflash {_BLOCK}",
        "dflash2": f"{_TRAIN} drafter=dflash2 {_BLOCK} train.vocabulary=48",
        "cell": f"{_TRAIN} drafter=none drafter._target_=cell.CellDrafter",
        **_IN_EVERY_RELEASE,
        "unfinished-run": f"run {_FEW} drafter=ngram {_SAMPLED_STREAKS} costs=written.yaml",
        "replay": "replay trace=stored/trace gate=cost costs=written.yaml",
        "quantized": f"quantize {_ON} "
        "target.weights=lut4+down_proj:trellis3+k_proj:int8+embed_tokens:q4+lm_head:q6",
    },
)
V0_2 = Release(
    "0.2.0",
    "stored-0.2",
    {
        "eagle3": f"{_TRAIN} drafter=eagle3 +drafter.recipe.intermediate_size=64 "
        "+drafter.recipe.taps=[-1,0,1] train.vocabulary=48 train.weights=q4",
        "dspark": f"{_TRAIN} drafter=dspark {_BLOCK.replace('drafter.', '+drafter.')}",
        "model": f"train {_ON} data.path=prompts.jsonl data.limit=10 max_tokens=12 drafter=model "
        "+drafter.recipe.rank=1 +drafter.recipe.taps=[final] train.weights=q8",
        **_IN_EVERY_RELEASE,
        "unfinished-run": f"run {_FEW} drafter._target_=recycle.RecycleDrafter "
        f"{_SAMPLED_STREAKS} costs=written.yaml",
        "replay": "replay trace=stored-0.2/trace gate=cost costs=written.yaml",
        "compared": f"run --compare {_FEW} data.limit=2 drafter=model gate=cost,fixed "
        "costs=written.yaml",
        "mix-trace": f"trace {_FEW} data.limit=2 drafter=mix drafter@drafter.parts.second=model "
        "gate.width=2",
        "pairs-trace": f"trace {_FEW} data.limit=2 drafter._target_=pairs.PairDrafter",
        "served": f"serve {_ON} drafter=model gate=fixed costs=written.yaml port=0",
        "recommended": f"recommend {_FEW} recommend.seconds=5",
        "exported": f"export {_ON} drafter=eagle3 drafter.path=stored-0.2/eagle3 "
        "export.format=speculators",
        "graph": "export target.path=narrow-model export.format=ncnn",
        "rotated": f"quantize {_ON} target.weights=q4 quantize.rotate=true",
    },
)
RELEASES = [V0_1, V0_2]
