"""`specdec check`: confirms that this machine's path is lossless, and shows what it costs."""

import logging
from dataclasses import replace

from specdec.analysis import format_curves
from specdec.cli import build
from specdec.cli.config import Config
from specdec.cli.job import Job
from specdec.cli.record_folder import RecordFolder, Save
from specdec.costs import cost_key
from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.file_format import FileFormat
from specdec.gates import FixedGate
from specdec.runs import check_lengths, compare
from specdec.runs.checks import plain_speeds, width_noise
from specdec.runs.inputs import fitting_costs

log = logging.getLogger(__name__)

READS = (
    *("target", "drafter", "accept", "costs", "foreign_costs", "prompt", "data", "batch_size"),
    *build.REQUEST_OPTIONS,
)
FORMAT = FileFormat(1)
PROMPTS, WIDTH, MOST_TOKENS = 3, 4, 48


def main(config: Config, job: Job) -> None:
    folder = RecordFolder(job.folder, "check.json", FORMAT, "mlx_lm_tokens_per_second")
    with folder.saving(config) as save, build.cores_turn(config):
        _check(config, save)


def _check(config: Config, save: Save) -> None:
    drafter, given = build.build_drafter(config.drafter), build.given_costs(config)
    if drafter is None:
        raise SpecdecError("There is nothing to check without a drafter. Try drafter=synthetic.")
    if config.sampling.temperature:
        raise SpecdecError("The check judges greedy decoding. Leave sampling.temperature at 0.")
    config.max_tokens = max(2 * WIDTH, min(config.max_tokens, MOST_TOKENS))
    request, rule = build.build_request(config), build.build_rule(config)
    config.data = replace(config.data, limit=config.data.limit or PROMPTS)
    prompts = build.read_conversations(config)
    target = build.build_target(config)
    check_lengths(prompts, target.encode)
    costs = fitting_costs(given, target, [drafter])
    here = cost_key(target)
    source = "" if given else " (the cached table; `specdec tune` measures it again)"
    if costs.kind != "measured":
        source = f" (a hypothetical table: {costs.kind})"
    print(f"\n{target.describe()}\n{here['hardware']}, MLX {here['mlx']}")
    print(f"\nVerify, in ms{source}\n{format_curves(costs.verify_ms, 'rows')}\n", flush=True)

    # A fixed width, so that rollback is exercised even where the cost gate would never draft.
    engine = Engine(target, drafter, FixedGate(WIDTH), accept=rule, batch_size=config.batch_size)
    pairs = [pair for (pair,) in compare([engine], prompts, request)]
    if not any(round.drafted for pair in pairs for round in pair.drafted.rounds):
        raise SpecdecError(f"{drafter.name} drafted nothing to check. Try drafter=synthetic.")
    forks = [(pair, pair.divergence) for pair in pairs if pair.divergence]
    print(f"Identical to plain decoding: {len(pairs) - len(forks)} of {len(pairs)} outputs")
    unexplained = 0
    for pair, fork in forks:
        tokens = pair.plain.prompt_tokens + pair.plain.tokens[: int(fork["position"])]
        gap, noise = abs(fork["logit_gap"]), width_noise(target, tokens, WIDTH + 1)
        unexplained += target.exact or gap > 2 * noise
        print(
            f"  {pair.conversation.prompt_id} first differs at token {fork['position']}. The two "
            f"logits are {gap:.3g} apart, and the width alone moves a logit by {noise:.3g}."
        )

    log.info("Timing plain decoding beside mlx-lm.")
    prompt = pairs[0].plain.prompt_tokens[-8:]
    ours, theirs = plain_speeds(target, config.target.adapter, prompt, config.max_tokens)
    print(f"Plain decoding: {ours:.3g} tokens/s; mlx-lm: {theirs:.3g}; ratio {ours / theirs:.2f}")

    report = {
        **here,
        "identical": 1 - len(forks) / len(pairs),
        "divergences": [{"prompt_id": p.conversation.prompt_id, **fork} for p, fork in forks],
        "costs": costs.kind,
        "verify_ms": costs.verify_ms,
        "plain_tokens_per_second": ours,
        "mlx_lm_tokens_per_second": theirs,
    }
    save(report)
    if unexplained:
        raise SpecdecError(
            "The check failed: outputs differ by more than rounding. Please report it."
        )
    print("The check passed.")
