"""The table of replays, and the reasons why a replay's rounds may not be a live run's."""

import pandas as pd

from specdec.analysis.methods import fixed_depth, short_names
from specdec.report.markup import Table
from specdec.report.tables import drafter_label

# These texts are stored in traces and replays. With the first two, a replay is flagged.
NEAR_TIES = "on these kernels a pass's width can flip a near-tie"
LEARNS = "the drafter learns from its passes, which depend on the gate"
# With these, a replay would not describe the real gate or drafter, so it is refused.
BY_WIDTH = "the drafter's tokens depend on the width or on skips"
OTHER_FEATURES = "the drafter stops by other features than it reports"
NO_BEAM = "the trace continues only the first choices"
STATIC = "the drafter's drafts are static"
REFUSED = (BY_WIDTH, OTHER_FEATURES, NO_BEAM, STATIC)
SOURCES = {
    "acceptance": "Acceptance",
    "target": "The target's time",
    "drafter": "The drafter's time",
}


def replay_table(replays: pd.DataFrame) -> Table:
    """Each gate's speed-up, and the best of the fixed widths, for each trace and cost table."""
    names = short_names(list(replays["config.costs"]))
    tables = [
        f"measured {name}".strip() if kind == "measured" else f"{name} (hypothetical)"
        for kind, name in zip(replays.costs, names, strict=True)
    ]
    options = replays.filter(regex=r"^config\.gate\.").astype(str).fillna("")
    depths = pd.Series(map(fixed_depth, replays.to_dict("records")), replays.index, dtype=float)
    gates, is_fixed = replays.gate.copy(), depths.notna()
    for _, same_name in options.groupby(replays.gate):  # one name may stand for several settings
        for column in same_name.columns[same_name.nunique() > 1]:
            gates[same_name.index] += (
                f", {column.removeprefix('config.gate.')}=" + same_name[column]
            )
    traces = pd.Series(short_names(list(replays["config.trace"])), replays.index)
    several = traces.groupby(replays.drafter).transform("nunique") > 1
    drafters = replays.drafter.mask(several, replays.drafter + ", " + traces)
    # Older versions replayed what is now refused.
    void = [any(d in str(caveats) for d in REFUSED) for caveats in replays.doubts]
    replays = replays.assign(table=tables, gate=gates, drafter=drafters, void=void)
    others = list(replays.gate[~is_fixed].unique())

    def cell(of_gate: pd.DataFrame) -> str:
        if of_gate.empty:
            return "-"
        if of_gate.void.any():
            return "not replayable"
        inexact = "" if of_gate.exact.all() else ", inexact"
        return f"{of_gate.speedup.mean():.2f} ({of_gate.share_of_oracle.mean():.0%}{inexact})"

    rows = []
    for _, of_table in replays.groupby(["config.trace", "table"], sort=False):
        first, fixed = of_table.iloc[0], of_table[is_fixed[of_table.index]]
        best = fixed[~fixed.void].nlargest(1, "speedup")
        cells = [cell(of_table[of_table.gate == gate]) for gate in others]
        if is_fixed.any():
            cells.insert(0, cell(best) + "".join(f" at {d:.0f}" for d in depths[best.index]))
        drafter = drafter_label(first.drafter, first.synthetic)
        rows.append([drafter, first.table, f"{first.oracle_speedup:.2f}", *cells])
    header = ["Drafter", "Costs", "Oracle", *(["Best fixed"] if is_fixed.any() else []), *others]
    caption = "Replayed, not timed: each gate's speed-up, with its share of the oracle's."
    note = "The oracle drafts chains, so a gate with trees can beat it."
    return Table("replays", caption, header, rows, 2, [note, *_hypotheses(replays)])


def _hypotheses(replays: pd.DataFrame) -> list[str]:
    """For each hypothetical table, which parts were measured. Older replays do not say."""
    notes = []
    for r in replays[replays.costs != "measured"].to_dict("records"):
        if pd.notna(r.get("sources.target")):
            parts = [f"{heading}: {r[f'sources.{part}']}." for part, heading in SOURCES.items()]
            parts += [r["mismatch"]] if pd.notna(r["mismatch"]) else []
            notes.append(" ".join([f"{r['table']}.", *parts]))
    return list(dict.fromkeys(notes))
