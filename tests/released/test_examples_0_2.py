"""The examples that the docs of 0.2.0 added, from their frozen copies."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from released.checks import NO_TUNING, SHORT, lossless, plain_text
from released.home import outputs_of, read_json, read_lines, serving, write_lines
from released.releases import LARGE, SMALL, TARGET, V0_1, V0_2
from support.architectures import GEMMA4_TEXT
from support.assistant_cases import write_assistant
from support.tiny import write_checkpoint, write_tokenizer
from support.vision_cases import random_image, write_vision_checkpoint

import drafters
import specdec
from specdec.target.network import PREFILL_CHUNK

slow = pytest.mark.slow
commands = V0_2.commands
QUICK = SHORT, NO_TUNING, "data.limit=2", "explain=0", "output_dir=out"


@pytest.fixture
def example(python):
    return lambda name, **names: python(name, V0_2, **names)


@pytest.fixture
def byte_models(shell, tmp_path, monkeypatch):
    """Moves to a folder whose models can spell any text."""
    for name in (SMALL, TARGET):
        folder = write_checkpoint(tmp_path / "bytes" / name, vocab_size=257)
        write_tokenizer(folder, letters=None)
    shutil.copy("written.yaml", "bytes")
    monkeypatch.chdir(tmp_path / "bytes")


def case(page, number, *expected):
    return pytest.param(commands(page)[number], *expected, id=f"{page}-{number}")


@pytest.mark.parametrize(
    ("line", "model", "weights"),
    [
        case("configuration", 0, TARGET, "q8"),
        case("targets", 0, TARGET, "q8"),
        case("targets", 1, SMALL, "q8"),
        case("weights", 1, TARGET, "q4-calibrated"),
    ],
)
def test_generate_prints_plain_decodings_text(shell, line, model, weights):
    prompt = shlex.split(line)[-1].removeprefix("prompt=")
    assert shell(line, SHORT, NO_TUNING) == plain_text(model, weights, prompt)


@pytest.mark.parametrize(
    ("line", "column", "values"),
    [
        case("comparing", 1, "gate", ["cost", "bandit", "heuristic"]),
        case("comparing", 2, "weights", ["q8", "q4-calibrated"]),
        case("drafters", 0, "drafter", ["mtp", "ngram"]),
        case("drafters", 4, "drafter", ["SmolLM2-135M-Instruct q8"]),
        case("gates", 0, "gate", ["cost", "fixed 3"]),
        case("gpus", 1, "exact", [True]),
        case("graphs", 2, "config.target.rows", [[1, 64]]),
        case("prompts", 1, "config.chat.template_kwargs.enable_thinking", [False]),
        case("weights", 0, "weights", ["q8", "q6"]),
        case("your-own-drafter", 0, "drafter", ["RecycleDrafter"]),
    ],
)
def test_a_run_is_lossless_and_has_its_arms(shell, line, column, values):
    shell(line, *QUICK)
    runs = specdec.load_runs("out").runs
    assert list(runs[column]) == values
    assert (runs.identical == 1).all()


def test_a_saved_config_takes_overrides(shell):
    _, first, second = commands("configuration")
    shell(first, SHORT, NO_TUNING)
    shell(second)
    assert outputs_of("second") == outputs_of("first")
    assert [lossless(run)[0].gate for run in ("first", "second")] == ["fixed 3", "fixed 5"]


def test_tuning(shell):
    shell(*commands("costs"), "output_dir=out")
    stored = read_json("out/costs.json")
    (drafter,) = stored["draft_ms"]
    prices = specdec.CostTable.load("out/costs.json").prices(drafter)
    for context, curve in stored["verify_ms"].items():
        assert {rows: prices.verify(int(rows), int(context)) for rows in curve} == curve


def test_checking_a_machine(shell):
    shell(commands("gpus")[0], "max_tokens=8", NO_TUNING)
    assert read_json("check/check.json")["identical"] == 1


@slow
@pytest.mark.parametrize("line", [case("readme", 0), case("comparing", 0)])
def test_the_recommended_command_runs(shell, line):
    printed = shell(line, SHORT, "recommend.seconds=2", "output_dir=out")
    command = read_json("out/recommendation.json")["command"]
    assert command in printed
    assert shell(command, "prompt=Hi") == plain_text(TARGET, "q8", "Hi")


def test_seeing_why(shell, example, blank_figures):
    run, report = commands("comparing")[3:5]
    shell(run, SHORT, NO_TUNING)
    shell(report)
    assert "near-tie" in Path("why/report/index.html").read_text().lower()

    shutil.copytree("why", "experiments/records/headline")
    rounds = example("records_1")["rounds"]
    assert len(rounds) == len(pd.read_parquet("why/rounds.parquet"))


def test_accuracy_beside_speed(shell):
    write_lines(Path("test.jsonl"), [{"question": "ab" * n, "answer": "#### 99"} for n in (1, 2)])
    shell(commands("comparing")[5], "data.path=test.jsonl", *QUICK)
    generations = specdec.load_runs("out").generations
    assert list(generations.correct) == [False] * 4  # the tiny tokenizer has no 9


def test_a_model_with_another_tokenizer(shell, byte_models):
    write_checkpoint(Path(large := "HuggingFaceTB/SmolLM3-3B"))
    text = shell(commands("drafters")[1], SHORT, NO_TUNING)
    assert text == plain_text(large, "q4-calibrated", "Hi")

    questions = [{"question_id": 7, "category": "rag", "turns": ["abc"]}]
    write_lines(Path("question.jsonl"), questions)
    shell(*commands("benchmarks"), *QUICK)
    assert lossless("out")[0]["config.drafter.prompt_tokens"] == 96


def test_a_calibrated_mix(shell):
    trace, run = commands("drafters")[2:4]
    shutil.copy("few.jsonl", "tuning.jsonl")
    shell(trace, SHORT, "gate.width=3")
    shell(run, *QUICK)
    assert lossless("out")[1].accepted.any()


def test_gemmas_assistant(shell):
    write_checkpoint(Path("google/gemma-4-E2B-it"), GEMMA4_TEXT)
    write_assistant(Path("google/gemma-4-E2B-it-assistant"), "plain")
    shell(commands("drafters")[5], *QUICK, "gate=fixed")
    assert lossless("out")[1].drafted.any()


def test_a_rule_of_ones_own(shell):
    shell(commands("gates")[1], *QUICK)
    (run,) = specdec.load_runs("out").runs.itertuples()
    assert (run.accept, run.lossy) == ("TopThree", True)


def test_the_engine(example, byte_models):
    names = example("engine_1")
    assert re.match(r"0 cancelled .*\n1 (max_tokens|end_token) ", names["printed"])
    names = example("engine_2", specdec=specdec, target=names["target"])
    shared = len(names["first"].prompt_tokens)
    if not names["target"].kernels.native:  # stock MLX keeps whole chunks of a prompt
        shared -= shared % PREFILL_CHUNK
    assert 0 < shared <= names["second"].cached_tokens


def test_grammars(shell, example, byte_models):
    assert re.fullmatch(r"\d{4}\n", shell(*commands("grammars"), NO_TUNING))
    names = example("grammars_1")
    assert re.fullmatch(r'\{"animal": ".*", "legs": [024]\}\n\d{4}\n', names["printed"], re.S)

    target = names["target"]
    rule = example("grammars_2", specdec=specdec, target=target)["NoRepeats"](target.vocab_size)
    tokens = specdec.generate(target, "abc", constraint=rule, max_tokens=32, end_tokens=()).tokens
    assert len(set(tokens)) == 32


def test_chats_and_samples(example, byte_models):
    names = {"specdec": specdec, "target": specdec.load_target(TARGET)}
    assert example("python_2", **names)["printed"].endswith("a:I choose the\n")
    names = example("python_4", **names)
    assert len({sample.text for sample in names["samples"]}) == 4
    first = names["samples"][0]
    entry = first.logprobs[0]
    assert (entry.token, len(entry.top)) == (first.tokens[0], 3)
    assert entry.logprob < 0 < entry.entropy


def test_prefill_forks_and_layers(example, tiny, tmp_path):
    names = example("targets_2", target=tiny, tokens=[1, 2, 3])
    assert names["output"].taps["final"].shape == (3, 64)
    (output,) = tiny.forward([specdec.Rows(names["other"], [4])])
    assert np.array(output.logits[0]) == pytest.approx(
        np.array(tiny.logits([1, 2, 3, 4])[-1]), 1e-3
    )

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 30}
    deep = specdec.load_target(write_checkpoint(tmp_path / "deep", **sizes))
    drafter = example("targets_3", target=deep, ModelDrafter=drafters.ModelDrafter)["drafter"]
    result = specdec.generate(deep, "abc", drafter=drafter, gate=specdec.FixedGate(2), max_tokens=6)
    assert result.tokens == specdec.generate(deep, "abc", max_tokens=6).tokens
    assert result.rounds[0].drafted == 2


def test_a_graph(shell):
    export, generate, _ = commands("graphs")
    shell(export)
    assert shell(generate, SHORT, NO_TUNING) == plain_text(SMALL, "f32", "Why is the sky blue?")


@slow
def test_images(shell, example, byte_models):
    (folder := Path("HuggingFaceTB/SmolVLM-256M-Instruct")).mkdir()
    write_vision_checkpoint(folder, "idefics3")
    for seed, name in enumerate(["cat.jpg", "a.jpg", "b.png"]):
        random_image(seed).save(name)
    text = shell(*commands("images"), SHORT, NO_TUNING)
    assert example("images_1")["printed"].startswith(text.removesuffix("\n"))

    prompts = f"data.path={shutil.copy(V0_2.examples / 'images_1.jsonl', '.')}"
    shell("specdec run target=smolvlm-256m drafter=ngram output_dir=out", prompts, SHORT, NO_TUNING)
    lossless("out")
    assert len(outputs_of("out")) == 4


def test_files_of_prompts(shell):
    line = commands("prompts")[0]
    Path("prompts.txt").write_text("abc\ndef\n")
    shell(line, SHORT, NO_TUNING, "output_dir=text")
    assert len(outputs_of("text")) == 2
    shell(line, f"data.path={V0_2.examples}/prompts_1.jsonl", SHORT, NO_TUNING, "output_dir=json")
    turns = [output[:2] for output in outputs_of("json")]
    assert (len(turns), turns[1:3]) == (4, [["trip", 0], ["trip", 1]])


@slow
def test_serving(shell, blank_figures, monkeypatch):
    first, recording, report, _, _ = commands("serving")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    options = f"port=0 {SHORT} {NO_TUNING}"
    with serving(f"{first} {options}") as url:
        code = (V0_2.examples / "serving_1.py").read_text()
        exec(code.replace("http://127.0.0.1:8000/v1", url), names := {})
    text = names["reply"].choices[0].message.content
    assert text + "\n" == plain_text(TARGET, "q8", "Why is the sky blue?")

    with serving(f"{recording} {options}") as url:
        client = names["client"].with_options(base_url=url)
        client.chat.completions.create(model=LARGE, messages=[{"role": "user", "content": "Hi"}])
    shell(report)
    assert list(pd.read_csv("served/report/served.csv").Answers) == [1]


@slow
def test_speculation_under_load(shell, blank_figures):
    *_, run, report = commands("serving")
    shell(run, SHORT, NO_TUNING, "data.limit=4")
    shell(report)
    assert list(specdec.load_runs("load").runs["config.load.rate"]) == [0.1, 0.4, 1.6]
    assert Path("load/report/gain_by_load.png").exists()


@slow
def test_training_a_small_model(shell):
    train, run = commands("training")[:2]
    shell(train, "max_tokens=8", "data.limit=10")
    shell(run, *QUICK)
    assert lossless("out")[1].accepted.any()


def test_fine_tuning_with_a_loss_of_ones_own(shell):
    loss = "train.loss._target_=focal.Focal", "train.loss.power=2"
    # The drafter that ships fits only the real model.
    shell(commands("training")[2], "train.init=stored/mtp", "max_tokens=8", *loss)
    assert read_json("tuned/training.json")["evaluations"][-1]["by_position"][0] > 0.1


@slow
def test_the_recipes_of_the_drafters_that_ship(shell):
    write_lines(Path("prompts/train.jsonl"), read_lines("few.jsonl"))
    model, mtp, dflash2 = commands("training")[5:]
    shell(model, "max_tokens=8")
    shell(mtp, "max_tokens=8", "train.taps=[0]", "train.init=stored/mtp")
    shell(dflash2, "max_tokens=8", "train.taps=[0]", "train.init=stored/dflash2")
    for folder in ("model", "mtp", "dflash2"):
        assert read_json(f"{folder}/training.json")["steps"] > 0


@slow
def test_training_in_two_processes(shell, on_every_core):
    launcher, _, job = commands("training")[3].partition(" -- ")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [sys.executable, "-c", "from mlx._distributed_utils.launch import main; main()"]
    launch += [*launcher.split()[1:], "--starting-port", str(port), "--", sys.executable, "-m"]
    options = ["target.threads=1", "target.weights=q8", "max_tokens=8"]
    subprocess.run([*launch, *job.split(), *options], stdin=subprocess.DEVNULL, check=True)
    assert Path("my-mtp/mtp.safetensors").exists()


def test_exporting_a_drafter(shell, tiny):
    shell(commands("training")[4], "drafter.path=stored/dflash2")
    drafter = drafters.DFlash2Drafter("exported")
    result = specdec.generate(
        tiny, "abc", drafter=drafter, gate=specdec.FixedGate(3), max_tokens=24
    )
    assert any(round.accepted for round in result.rounds)


def test_a_rotated_model(shell):
    quantize, generate = commands("weights")[2:]
    shell(quantize)
    text = shell(generate, f"drafter.path={V0_1.copy}/mtp", SHORT, NO_TUNING)
    assert text == plain_text("360m-rotated", "stored", "Hi")


def test_the_tutorial(shell, example, blank_figures):
    names = example("tutorial_2")
    plain = specdec.generate(names["target"], "List the multiplication table of 3.")
    assert names["result"].tokens == plain.tokens
    run, report = commands("tutorial")
    shell(run, SHORT, NO_TUNING)
    shell(report)
    assert re.search(r"(?s)EchoDrafter.*ngram", Path("echo-run/report/speedup.md").read_text())


def test_a_drafter_that_learns_from_the_target(example):
    first, second = map(int, re.findall(r"(\d+) tokens", example("your-own-drafter_4")["printed"]))
    assert 0 < first <= second
