"""Measures a learned drafter's inputs, as it drafts along its target's own text."""

from collections.abc import Callable

from specdec.calibration.recorder import Recorder
from specdec.calibration.text import calibration_prompts, write_answers
from specdec.kernels import Kernels
from specdec.speculation import Drafter, restoring
from specdec.speculation.cursor import propose
from specdec.speculation.forcing import TeacherForcing
from specdec.system.progress import progress_bar
from specdec.target import Target
from specdec.weights.statistics import Statistics

WIDTH = 4  # tokens in each draft, and also the stride from one draft to the next


def measure_drafter(
    drafter: Drafter, target: Target, build_on: Callable[[Kernels], None]
) -> Statistics:
    """`build_on` must make the drafter's model anew, on the kernels that it is given."""
    recorder = Recorder(target.kernels)
    build_on(recorder.kernels)
    texts = write_answers(target, calibration_prompts(target.encode, None))
    with restoring(drafter), progress_bar("Calibrating the drafter", "texts") as progress:
        for done, (tokens, prompt_length) in enumerate(texts, start=1):
            taps = target.prefill(target.new_cache(), tokens[:-1], drafter.taps).taps
            forced = TeacherForcing(drafter, target, tokens, prompt_length, taps)
            while len(forced.future) >= WIDTH:
                propose([forced.cursor], [WIDTH])
                recorder.settle()
                forced.advance(WIDTH)
            progress(done, len(texts))
    return recorder.statistics(sum(len(text.tokens) - 1 for text in texts))
