"""The table of replays, and the reasons why a replay's rounds may not be a live run's."""

from collections.abc import Mapping, Sequence

import pandas as pd

from specdec.analysis.names import drafter_title, rank, short_paths
from specdec.analysis.settings import chain_width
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
TRACED_WIDTH = 8  # a trace's drafts are this deep, unless its gate may go wider


def replay_table(
    replays: pd.DataFrame, names: Mapping[str, str] | None = None, order: Sequence[str] = ()
) -> Table:
    """Each gate's speed-up, and the best of the fixed widths, for each trace and cost table."""
    names, files = names or {}, short_paths(list(replays["config.costs"]))
    tables = [
        f"measured {name}".strip() if kind == "measured" else f"{name} (hypothetical)"
        for kind, name in zip(replays.costs, files, strict=True)
    ]
    widths = replays.reindex(columns=["config.gate.width"]).iloc[:, 0]
    depths = pd.Series(map(chain_width, replays.gate, widths), replays.index, dtype=float)
    traces = pd.Series(short_paths(list(replays["config.trace"])), replays.index)
    titles = _titles(replays)
    drafters = replays.drafter.combine(
        titles, lambda name, title: names.get(name, names.get(title, title))
    )
    ranks = [
        rank(aliases, order) for aliases in zip(drafters, titles, replays.drafter, strict=True)
    ]
    several = traces.groupby(drafters).transform("nunique") > 1
    drafters = drafters.mask(several, drafters + ", " + traces)
    # Older versions replayed what is now refused.
    void = [any(d in str(caveats) for d in REFUSED) for caveats in replays.doubts]
    replays = replays.assign(table=tables, gate=_gates(replays), drafter=drafters)
    replays = replays.assign(void=void, depth=depths, place=ranks).sort_values(
        "place", kind="stable"
    )
    groups = [group for _, group in replays.groupby(["config.trace", "table"], sort=False)]
    best = list(map(_best_fixed, groups))
    # A sweep over every width is summed up by its best.
    is_swept = all(map(_tries_every_width, groups))
    shown = replays.gate[replays.depth.isna()] if is_swept else replays.gate
    gates = sorted(shown.unique(), key=lambda gate: rank([gate, names.get(gate, gate)], order))

    rows = []
    for group, best_fixed in zip(groups, best, strict=True):
        first = group.iloc[0]
        cells = [best_fixed or "-"] if any(best) else []
        cells += [_cell(group[group.gate == gate]) for gate in gates]
        drafter = drafter_label(first.drafter, first.synthetic)
        rows.append([drafter, first.table, f"{first.oracle_speedup:.2f}", *cells])
    header = ["Drafter", "Costs", "Oracle", *(["Best fixed"] if any(best) else [])]
    header += [names.get(gate, gate) for gate in gates]
    caption = "Replayed, not timed: each gate's speed-up, with its share of the oracle's."
    note = "The oracle and the fixed widths draft chains, so a gate with trees can beat both."
    return Table("replays", caption, header, rows, 2, [note, *_hypotheses(replays)])


def replay_names(replays: pd.DataFrame) -> set[str]:
    """All that `names` and `order` may call their drafters and gates."""
    return {*replays.drafter, *_titles(replays), *_gates(replays)} if len(replays) else set()


def _titles(replays: pd.DataFrame) -> pd.Series:
    return pd.Series(map(drafter_title, replays.to_dict("records")), replays.index)


def _hypotheses(replays: pd.DataFrame) -> list[str]:
    """For each hypothetical table, which parts were measured. Older replays do not say."""
    notes = []
    for r in replays[replays.costs != "measured"].to_dict("records"):
        if pd.notna(r.get("sources.target")):
            parts = [f"{heading}: {r[f'sources.{part}']}." for part, heading in SOURCES.items()]
            parts += [r["mismatch"]] if pd.notna(r["mismatch"]) else []
            notes.append(" ".join([f"{r['table']}.", *parts]))
    return list(dict.fromkeys(notes))


def _gates(replays: pd.DataFrame) -> pd.Series:
    """One name may stand for several settings."""
    options = replays.filter(regex=r"^config\.gate\.").astype(str).fillna("")
    gates = replays.gate.copy()
    for _, same_name in options.groupby(replays.gate):
        for column in same_name.columns[same_name.nunique() > 1]:
            option = column.removeprefix("config.gate.")
            gates[same_name.index] += f", {option}=" + same_name[column]
    return gates


def _best_fixed(replays: pd.DataFrame) -> str | None:
    """Over every width. An older replay did not try them, so it needs a sweep that did."""
    replays = replays[~replays.void]
    tried = replays.reindex(columns=["best_fixed_speedup", "best_fixed_width"]).dropna()
    if tried.empty and not _tries_every_width(replays):
        return None
    recorded = replays.loc[tried.index].assign(
        speedup=tried.best_fixed_speedup, depth=tried.best_fixed_width
    )
    candidates = pd.concat([recorded, replays[replays.depth.notna()]])
    best = candidates.astype({"speedup": float}).nlargest(1, "speedup")
    best = best.assign(share_of_oracle=best.speedup / best.oracle_speedup)
    return f"{_cell(best)} at {best.depth.iloc[0]:.0f}"


def _tries_every_width(replays: pd.DataFrame) -> bool:
    widest = int(max(TRACED_WIDTH, replays.depth.max()))
    return set(replays.depth[~replays.void]) >= set(range(1, widest + 1))


def _cell(replays: pd.DataFrame) -> str:
    if replays.empty:
        return "-"
    if replays.void.any():
        return "not replayable"
    inexact = "" if replays.exact.all() else ", inexact"
    return f"{replays.speedup.mean():.2f} ({replays.share_of_oracle.mean():.0%}{inexact})"
