# %%
import matplotlib.pyplot as plt

import specdec

records = specdec.load_runs("../experiments/records/depth")
runs = records.runs.rename(
    columns={"config.gate.width": "depth", "config.drafter.acceptance": "acceptance"}
)
speedups = runs.pivot(index="depth", columns="acceptance", values="speedup")
speedups.round(2)

# %%
first = runs.iloc[0]
prices = specdec.CostTable.load(f"{first.folder}/costs.json").prices(first.drafter_key)
depths = range(1, 9)

_, axes = plt.subplots(figsize=(5, 3), subplot_kw={"xlabel": "Depth", "ylabel": "Speed-up"})
for acceptance, measured in speedups.items():
    (points,) = axes.plot(measured, "o", label=acceptance)
    predicted = [specdec.expected_speedup(acceptance, depth, prices) for depth in depths]
    axes.plot(depths, predicted, "--", color=points.get_color())
axes.legend(title="Acceptance", bbox_to_anchor=(1, 1))
# %%
records.rounds.groupby("rows").verify_ms.describe()[["count", "25%", "50%", "75%"]].round(1)
