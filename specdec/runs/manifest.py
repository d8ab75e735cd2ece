"""Says what a run was made with."""

import functools
import hashlib
import json
import platform
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from specdec.costs import CostTable
from specdec.costs.store import cost_key
from specdec.engine import Engine
from specdec.prompts import Conversation
from specdec.store.home import short_path
from specdec.store.kinds import RUN_VERSION
from specdec.store.sources import package_digest
from specdec.system.machine import PACKAGES


def make_manifest(
    engine: Engine, conversations: Sequence[Conversation], costs: CostTable
) -> dict[str, Any]:
    drafter, gate = engine.drafter, engine.gate
    versions = {package: metadata.version(package) for package in PACKAGES}
    return {
        "format_version": RUN_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **versions},
        "commit": _commit(),
        "source_digest": package_digest(),
        "model": short_path(engine.target.name),
        **cost_key(engine.target),
        "tuned_path": engine.target.network.tuned,
        "weights_expanded": engine.target.expanded or bool(drafter and drafter.expanded),
        "exact": engine.target.exact,
        "batch_size": engine.batch_size,
        "drafter": drafter.name if drafter else None,
        "drafter_key": drafter.cost_key if drafter else None,
        "synthetic": bool(drafter and drafter.needs_continuation),
        "gate": gate.name if drafter and gate else None,
        "accept": engine.rule.name,
        "lossy": engine.rule.lossy,
        "costs": costs.kind,
        "prompt_hash": prompt_hash(conversations),
    }


def prompt_hash(conversations: Sequence[Conversation]) -> str:
    prompts = [[c.prompt_id, c.category, *c.contents()] for c in conversations]
    return hashlib.sha256(json.dumps(prompts).encode()).hexdigest()


@functools.cache
def _commit() -> str | None:
    """specdec's own commit: from its checkout, or from the git URL that it was installed by."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists() and (root / "drafters").is_dir():
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40"]
        try:
            return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
        except OSError:
            return None
    origin = json.loads(metadata.distribution("specdec").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")
