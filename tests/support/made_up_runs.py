"""Run folders with made-up times, in the format of the first release."""

import json

import numpy as np
import pandas as pd
import yaml


def write_run(
    folder,
    seconds,
    *,
    width=2,
    accepted=1,
    rounds=10,
    config=None,
    categories=("a_1", "b&c"),
    columns=None,
    fields=None,
    lengths=(9,),
    **manifest,
):
    """`seconds` is (prompts, 2): with the drafter, and plainly. Categories and lengths alternate.

    `columns` replace those of the rounds, and `fields` those of each generation.
    """
    folder.mkdir(parents=True)
    count, tokens = len(seconds), list(range(1 + rounds * (accepted + 1)))
    lines = [
        {
            "prompt_id": f"p{i}",
            "turn": 0,
            "category": categories[i % len(categories)],
            "text": "x",
            "tokens": tokens,
            "baseline_tokens": tokens,
            "prompt_length": lengths[i % len(lengths)],
            "finish_reason": "max_tokens",
            "divergence": None,
            "decode_seconds": ours,
            "baseline_decode_seconds": plain,
            **{
                f"{arm}{t}_seconds": 1
                for arm in ("", "baseline_")
                for t in ("prefill", "first_token")
            },
            **(fields or {}),
        }
        for i, (ours, plain) in enumerate(np.asarray(seconds, float).tolist())
    ]
    (folder / "generations.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    pd.DataFrame(
        {
            "prompt_id": np.repeat([line["prompt_id"] for line in lines], rounds),
            "turn": 0,
            "round": np.tile(np.arange(rounds), count),
            "context": 20,
            "width": width,
            "drafted": width,
            "rows": width + 1,
            "accepted": accepted,
            "emitted": accepted + 1,
            "draft_ms": 1.0,
            "verify_ms": 10.0,
            "other_ms": 0.1,
            **(columns or {}),
        }
    ).to_parquet(folder / "rounds.parquet")
    manifest = {
        "format_version": 1,
        "model": "m",
        "hardware": "cpu",
        "model_revision": "r",
        "prompt_hash": "h",
        "drafter": "d",
        "drafter_key": "d",
        "gate": f"fixed {width}",
        "synthetic": False,
        "weights": "q8",
        **manifest,
    }
    costs = {"format_version": 1, "key": {}, "verify_ms": {"128": {"1": 10, "9": 18}}}
    costs["draft_ms"] = {"d": {"128": {"1": 1, "8": 8}}}
    options = {"data": {}, "gate": {"width": width}, "drafter": {}, "seed": 0} | (config or {})
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "costs.json").write_text(json.dumps(costs))
    (folder / "config.yaml").write_text(yaml.safe_dump(options))
    (folder / "summary.json").write_text(json.dumps({"format_version": 1, "outputs": count}))
