"""`specdec check`: confirms that this machine's paths are lossless, and shows what they cost."""

from dataclasses import replace
from functools import partial

from specdec.checks.machine import MachineCheck
from specdec.cli import build
from specdec.cli.job import Job
from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.gates import FixedGate
from specdec.options.schema import Config
from specdec.runs.arms import proved_rule, request_of
from specdec.runs.compare import check_lengths, prompt_of
from specdec.runs.inputs import fitting_costs
from specdec.store.files import write_text
from specdec.store.job import hold
from specdec.store.kinds import CHECK
from specdec.store.record import RecordFolder

PROMPTS, WIDTH, MAX_TOKENS = 3, 4, 48


def main(config: Config, job: Job) -> None:
    if config.sampling.temperature:
        raise SpecdecError("The check judges greedy decoding. Leave sampling.temperature at 0.")
    config.max_tokens = max(2 * WIDTH, min(config.max_tokens, MAX_TOKENS))
    config.data.limit = config.data.limit or PROMPTS
    folder = RecordFolder(CHECK, job.folder, "mlx_lm_tokens_per_second")
    folders = [] if config.output_dir is None else [folder]
    with hold(*folders, threads=build.thread_count(config)):
        check, could_be_exact = _check_identity(config)
        if build.build_target(config).graph:
            check.check_graph(build.build_target(config))
        else:
            check.check_speed(partial(build.build_target, config), build.unload_target)
        if could_be_exact:
            exact = replace(config, target=replace(config.target, exact=True))
            check.check_exact_mode(partial(_engine, exact))
        check.conclude()
        if folders:
            folder.save(check.fields)
            # In an indented block, any text stays text.
            write_text(job.folder / "check.md", "".join(f"    {line}\n" for line in check.lines))
    if check.failures:
        raise SpecdecError(f"The check failed: {check.failures[0]}. Please report its output.")


def _check_identity(config: Config) -> tuple[MachineCheck, bool]:
    """Also returns whether padding could make the target exact."""
    request, given = request_of(config), build.given_costs(config)
    conversations, engine = build.read_conversations(config), _engine(config)
    target, drafter = engine.target, engine.drafter
    assert drafter is not None
    check_lengths(conversations, target.encode)
    prompts = {c.prompt_id: prompt_of(c, [], target.encode) for c in conversations}
    check = MachineCheck({id: replace(request, prompt=prompt) for id, prompt in prompts.items()})
    check.describe(target, drafter.name, fitting_costs(given, target, [drafter]), given is None)
    check.check_identity(engine)
    return check, target.network.tuned and not target.exact


def _engine(config: Config) -> Engine:
    """At a fixed width, to exercise rollback even where the cost gate would never draft."""
    rule = proved_rule(build.build_rule(config))
    _, drafter = build.choose_drafter(config)
    if drafter is None:
        raise SpecdecError("There is nothing to check without a drafter. Try drafter=synthetic.")
    target = build.build_target(config)
    return Engine(target, drafter, FixedGate(WIDTH), accept=rule, batch_size=config.batch_size)
