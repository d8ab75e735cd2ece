# %%
import pandas as pd

import specdec
from drafters import NgramDrafter

target = specdec.load_target("HuggingFaceTB/SmolLM2-360M-Instruct", weights="q8")
prompt = "Fix the spelling: The quick brown fox jumpd over the lazy dog in the forrest."
result = specdec.generate(
    target, prompt, drafter=NgramDrafter(), gate=specdec.FixedGate(4), max_tokens=48
)
result

# %%
plain = specdec.generate(target, prompt, max_tokens=48)
print("Identical:", result.tokens == plain.tokens)
print("Passes:", len(result.rounds), "with the drafter,", len(plain.rounds), "without")

# %%
pd.DataFrame(result.rounds).drop(columns="notes").head(8).round(2)

# %%
records = specdec.load_runs("../experiments/records/drafters")
records.runs[["drafter", "speedup", "tokens_per_round", "identical"]].round(2)

# %%
names = records.runs.set_index("run").drafter
times = records.rounds.groupby("run", observed=True)[["draft_ms", "verify_ms", "other_ms"]].mean()
axes = times.rename(index=names).plot.barh(
    stacked=True, figsize=(6, 2.2), xlabel="Milliseconds a round", ylabel=""
)
axes.legend(bbox_to_anchor=(1, 1))
