"""Says which parts of a replay were measured, and on what."""

from specdec.costs import CostTable
from specdec.costs.curves import ANY_DRAFTER
from specdec.traces.store import Trace


def find_sources(trace: Trace, costs: CostTable) -> dict[str, str]:
    """Each part's source. `costs` is the given table, before it borrows any of the trace's."""
    traced = trace.costs.key.get("hardware", "the trace's machine")
    real = "made up by a synthetic drafter" if trace.about.synthetic else "measured"
    sources = {"acceptance": f"{real}, on {_traced_model(trace)}", "target": _target_source(costs)}
    is_priced = {trace.about.drafter_key, ANY_DRAFTER} & costs.draft_ms.keys()
    if costs.whole_rounds:
        sources["drafter"] = "within those rounds, so it is not the traced drafter's own"
    elif costs.key.get("drafter_estimated"):
        sources["drafter"] = "estimated, by the same roofline"
    elif costs.kind == "estimate" and ANY_DRAFTER in costs.draft_ms:
        sources["drafter"] = "as written in the table"
    elif is_priced and costs.kind != "estimate":
        sources["drafter"] = sources["target"]
    else:
        fix = "Add `drafter:` to the roofline" if costs.kind == "estimate" else "Add draft_ms"
        sources["drafter"] = (
            f"assumed, at the share of a plain step that it has on {traced}. {fix} to price it"
        )
    return sources


def model_mismatch(trace: Trace, costs: CostTable) -> str | None:
    """A sentence, if the table names a model that the trace is not known to be of."""
    name, revision = costs.key.get("model"), costs.key.get("model_revision")
    if revision and revision == trace.costs.key.get("model_revision"):
        return None
    if not (name or revision) or (name and name.lower() == trace.about.model.lower()):
        return None
    are_comparable = revision or trace.about.model  # an older trace has only a revision
    return (
        f"The trace and the table {'are' if are_comparable else 'may be'} of different models: "
        f"{_traced_model(trace)} and {_model(name, revision)}. The figures assume that drafts "
        "would be accepted as often on the second."
    )


def _target_source(costs: CostTable) -> str:
    key = costs.key
    if costs.kind in ("measured", "foreign"):
        weights = f" at {key['weights']}" if key.get("weights") else ""
        return f"measured{weights}, on {key.get('hardware', 'an unnamed machine')}"
    if costs.kind == "published":
        return "measured by others, as published"
    if costs.kind == "written":
        return "as written in the table"
    if "tflops" not in key:  # saved by release 0.2 or before
        return "estimated, by a roofline"
    overhead = f"{key['overhead_ms']:g} ms of" if key["overhead_ms"] else "no"
    return (
        f"estimated, by a roofline of {key.get('model', 'the given sizes')} at {key['bits']:g} "
        f"bits, {key['bandwidth_gb_s']:g} GB/s and {key['tflops']:g} TFLOPS, with {overhead} "
        "overhead a pass"
    )


def _traced_model(trace: Trace) -> str:
    return _model(trace.about.model, trace.costs.key.get("model_revision"))


def _model(name: str | None, revision: str | None) -> str:
    return name or f"the model of revision {str(revision)[:7]}"
