import json
from pathlib import Path

import pytest
from support.tiny import write_checkpoint, write_tokenizer

import specdec
from drafters import MtpDrafter
from specdec.training.shards import Shard

TEMPLATE = "{{ strftime_now('%Y%m') }}{{ messages[-1].content }}{{ mood }}"


@pytest.fixture
def model(tmp_path):
    write_tokenizer(write_checkpoint(tmp_path / "model"), chat_template=TEMPLATE)
    return tmp_path / "model"


def read(file):
    return json.loads(Path(file).read_text())


def test_a_variable_is_used_saved_hashed_and_not_pooled(cli, model):
    usual = (f"target.path={model}", "prompt=Hi", "max_tokens=2", "costs=m1-max", "gate=fixed")
    mood = "chat.template_kwargs.mood=glad"
    assert cli("run", *usual, "output_dir=runs/a").status == 0
    again = cli("run", "runs/a/config.yaml", mood, "output_dir=runs/b", defaults=False)
    assert again.status == 0
    lengths = [read(f"runs/{name}/generations.jsonl")["prompt_length"] for name in "ab"]
    assert lengths == [len("202601Hi"), len("202601Higlad")]
    assert "prompt_hash" in cli("report", "runs=runs", defaults=False).err

    assert (
        cli("generate", *usual, mood, "chat.template_kwargs.now=2031-03-04", "output_dir=g").status
        == 0
    )
    tokens = read("g/generation.json")["prompt_tokens"]
    assert specdec.load_target(model).tokenizer.decode(tokens) == "203103Higlad"


def test_prompts_that_do_not_fit_are_counted_and_can_be_skipped(cli):
    Path("p.txt").write_text(f"Hi\n{'a' * 2000}\n")
    usual = ("data.path=p.txt", "max_tokens=2", "costs=m1-max", "gate=fixed", "output_dir=a")
    assert "data.skip_unusable=true leaves out 1 of 2" in cli("run", *usual).err
    assert "Left out 1 of 2" in cli("run", *usual, "data.skip_unusable=true").err
    assert read("a/generations.jsonl")["prompt_length"] == len("u:Hi a:")


def test_training_answers_with_the_variables_on_the_fixed_day(model, tmp_path):
    target, out = specdec.load_target(model, threads=1), tmp_path / "out"

    def train(mood):
        options = {"max_tokens": 6, "epochs": 1, "held_out": 1, "evaluations": 1}
        prompts = [f"p{i}" for i in range(8)]
        specdec.train(MtpDrafter(), target, prompts, out, template_kwargs={"mood": mood}, **options)

    train("glad")
    prompts = [e.tokens[: e.prompt_length] for e in Shard(out / "answers/00000").read()]
    assert min(map(target.tokenizer.decode, prompts)) == "202601p0glad"
    with pytest.raises(specdec.SpecdecError, match="mood='glad' there"):
        train("sad")
