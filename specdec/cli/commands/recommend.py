"""`specdec recommend`: tries the drafters that fit, and names the fastest."""

import logging
import random
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from specdec.analysis.statistics import MIN_UNITS
from specdec.cli import build
from specdec.cli.arguments import split_arguments
from specdec.cli.auto import LOOKUP, listed_drafters, named_original
from specdec.cli.job import Job
from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.options.saved import write_config
from specdec.options.schema import Config
from specdec.report.tables import format_table, number
from specdec.runs.compare import LiveArm, check_lengths
from specdec.runs.inputs import checkpoint_of, pinned_options
from specdec.runs.race import measure, race
from specdec.store.home import without_home
from specdec.store.job import hold
from specdec.store.kinds import CONFIG, RECOMMENDATION
from specdec.store.record import RecordFolder
from specdec.target import Target

log = logging.getLogger(__name__)

PRICED_BY, RACED_BY = 0.4, 0.7  # shares of the time by which pricing and racing must end

MIX = "drafter=mix drafter.enough=0.5 drafter@drafter.parts.second={0}"
SMALL = "{0}.adapted=true {0}.weights=q4-calibrated+embed_tokens:q8 {0}.prompt_tokens=128"
# For a target that lists no drafters. The likeliest to win come first, in case the time runs out.
UNLISTED = (
    MIX.format("mtp"),
    f"{MIX.format('model')} {SMALL.format('drafter.parts.second')}",
    "drafter=mtp",
    f"drafter=model {SMALL.format('drafter')}",
    "drafter=dflash2",
)
WEIGHTLESS = ("drafter=suffix", "drafter=recycling")  # for every target


class Choice(NamedTuple):
    words: list[str]  # the overrides that choose its drafter
    config: Config


def main(config: Config, job: Job) -> None:
    started, seconds = monotonic(), config.recommend.seconds
    if job.in_sweep or job.arguments.has_config_file or "experiment" in job.arguments.names:
        raise SpecdecError("recommend chooses the set-up. Leave out any config, experiment or -m.")
    prompts = [replace(c, turns=c.turns[:1]) for c in build.read_conversations(config)]
    random.Random(config.seed).shuffle(prompts)
    folder = RecordFolder(RECOMMENDATION, job.folder, "command")
    with hold(folder, threads=build.thread_count(config)):
        target = build.build_target(config)
        target.check_timed()
        check_lengths(prompts, target.encode)
        log.info(target.describe())
        choices = dict(_fitting(job, _candidates(config), target, started + PRICED_BY * seconds))
        # The winner is measured on other prompts, or its luck would be counted as speed.
        half = len(prompts) // 2 if len(prompts) >= 2 * MIN_UNITS else None
        log.info("Racing %d set-ups.", len(choices))
        shares = race(list(choices), prompts[:half], started + RACED_BY * seconds)
        best = next(iter(shares))
        summary = measure(best, prompts[half:], started + seconds)
        pays = (summary["speedup_ci"] or [summary["speedup"] or 0])[0] > 1
        words, chosen = choices[best] if pays else _choice(job, ["drafter=none"])
        kept = _other_words(job, r"data|prompt|image|recommend|output_dir|drafter")
        command = shlex.join(["specdec", "generate", *kept, *words])
        tried = {without_home(shlex.join(choices[a].words)): share for a, share in shares.items()}
        folder.save({"command": without_home(command), "tried": tried, "best": summary})
        write_config(job.folder, pinned_options(chosen))

    names = _names(choices)
    rows = [[names[arm], number(share, ".0%")] for arm, share in shares.items()]
    print(f"\n{format_table([['drafter', 'of the best speed'], *rows])}\n")
    if len(shares) > 1 and shares[best] is None:
        print("They were not compared, so the first is taken. Raise recommend.seconds.")
    print(_verdict(names[best], summary, pays))
    print(f'\n  {command} prompt="..."\n\nIt is saved as {job.folder / CONFIG}')


def _candidates(config: Config) -> list[str]:
    """The list of drafter=auto comes first. Those that do not fit are passed over later."""
    checkpoint, given = checkpoint_of(config.target), config.target.drafters
    others = () if given or named_original(checkpoint) else UNLISTED
    return list(dict.fromkeys([*listed_drafters(checkpoint, given), *others, *WEIGHTLESS]))


def _fitting(
    job: Job, candidates: list[str], target: Target, deadline: float
) -> Iterator[tuple[LiveArm, Choice]]:
    """The user's own drafter comes first. Making an engine measures its drafter's costs."""
    typed = [word for word in job.arguments.words if word not in _other_words(job, "drafter")]
    typed = [] if "drafter=auto" in typed else typed
    listed = [words for words in map(str.split, candidates) if words != typed]
    fitted = False
    for words in [typed, *listed] if typed else listed:
        if fitted and monotonic() > deadline:
            log.info("There was no time for every drafter. Raise recommend.seconds to try more.")
            return
        _, config = choice = _choice(job, words)
        try:
            arm = build.plan(config)
            engine = Engine(target, arm.drafter, arm.gate, accept=arm.rule, batch_size=1)
        except SpecdecError as error:
            if words is typed or words == [LOOKUP]:  # a lookup fails only by another option
                raise
            log.info("Passed over %s. %s", shlex.join(words), error)
        else:
            fitted = True
            yield LiveArm(engine, arm.request), choice


def _choice(job: Job, words: list[str]) -> Choice:
    overrides = split_arguments([*_other_words(job, "drafter"), *words]).overrides
    return Choice(words, job.compose(overrides))


def _other_words(job: Job, groups: str) -> list[str]:
    """The command line's words, without the options of the groups that the regex matches."""
    return [word for word in job.arguments.words if not re.match(rf"[+~]*({groups})[.=@]", word)]


def _names(choices: dict[LiveArm, Choice]) -> dict[LiveArm, str]:
    """Two set-ups of one drafter go by their options."""
    names = {arm: arm.engine.drafter.name if arm.engine.drafter else "none" for arm in choices}
    counts = Counter(names.values())
    return {
        arm: name if counts[name] == 1 else shlex.join(choices[arm].words)
        for arm, name in names.items()
    }


def _verdict(name: str, summary: dict[str, Any], pays: bool) -> str:
    if summary["speedup"] is None:
        return "Nothing pays: these answers are too short to time."
    interval = "with no interval, which needs more prompts or recommend.seconds"
    if summary["speedup_ci"]:
        interval = "95% interval {:.2f} to {:.2f}".format(*summary["speedup_ci"])
    found = f"{summary['speedup']:.2f}x plain decoding on {summary['prompts']} prompts ({interval})"
    if pays:
        return f"The best is {name}: {found}. Use it with:"
    return f"Nothing clearly pays. The best, {name}, gave {found}. Decode plainly:"
