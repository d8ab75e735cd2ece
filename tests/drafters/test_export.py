"""The fixtures are speculators' own logits, from the very files that are exported here."""

import json

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file
from scipy.special import log_softmax
from support.drafter_cases import DRAFT_IDS, EXPORT_FIXTURES, HEAD, describe_export
from support.drafter_files import CLASSES, draft_along_the_text, load_case
from support.export_cases import EXPORTS, drafter_of

from specdec.learned.export import export_drafter


@pytest.mark.parametrize("case", EXPORTS)
def test_speculators_drafts_from_an_export_as_we_do(case, any_deep, tmp_path, monkeypatch):
    ours = drafter_of(case, any_deep, tmp_path / "ours")
    export_drafter(ours, any_deep, tmp_path / "out")
    with safetensors.safe_open(EXPORT_FIXTURES / f"{case}.safetensors", "numpy") as file:
        (config, sums), theirs = json.loads(file.metadata()["export"]), file.get_tensor("logits")
    assert describe_export(tmp_path / "out") == (config, pytest.approx(sums, abs=1e-4))
    for drafter in (ours, CLASSES[ours.name](tmp_path / "out")):
        with monkeypatch.context() as patch:
            found = draft_along_the_text(drafter, any_deep, patch)["logits"]
        np.testing.assert_allclose(log_softmax(found, -1), log_softmax(theirs, -1), atol=2e-3)


def test_the_command_takes_the_head_from_the_checkpoint(cli, deep_llama, any_deep, tmp_path):
    drafter_of("dflash", any_deep, tmp_path / "ours")
    words = [
        f"target.path={deep_llama}",
        "target.weights=q4",
        "drafter=dflash",
        "drafter.path=ours",
    ]
    for _ in range(2):
        assert cli("export", *words, "export.format=speculators", "output_dir=out").status == 0
    assert np.array_equal(load_file("out/model.safetensors")["lm_head.weight"], HEAD[DRAFT_IDS])
    before = (tmp_path / "ours/config.json").read_bytes()
    assert "holds other files" in cli("export", *words, "output_dir=ours").err
    assert (tmp_path / "ours/config.json").read_bytes() == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["drafter=mtp"], "no layout for the drafter mtp"),
        (["drafter=ngram"], "no layout for the drafter ngram"),
        (["drafter=dflash", "drafter.path=scaled"], "a multiplier or a soft cap"),
        (["drafter=dspark", "drafter.path=gated"], "gated bias from the previous token, and vLLM"),
        (["drafter=dspark", "drafter.path=rnn"], "rnn bias from the previous token, and vLLM"),
        (["drafter=dspark", "drafter.path=own"], "embed_tokens that is not its target's"),
        (["drafter=dflash", "export.format=gguf"], "Choose: speculators"),
    ],
)
def test_what_cannot_be_exported_is_refused(cli, deep_llama, tmp_path, words, cause):
    load_case("dflash-scaled", tmp_path / "scaled")
    load_case("dspark-deepspec", tmp_path / "own")
    load_case("dspark-gated", tmp_path / "gated")
    load_case("dspark-rnn", tmp_path / "rnn")
    done = cli("export", f"target.path={deep_llama}", *words, "output_dir=out")
    assert (done.status, done.err.count("\n"), cause in done.err) == (1, 1, True)
    assert not (tmp_path / "out").exists()


def test_the_verifier_is_one_that_vllm_loads(cli, deep_llama, any_deep, tmp_path, monkeypatch):
    def verifier_in(folder):
        config = json.loads((tmp_path / folder / "config.json").read_text())
        return config["speculators_config"]["verifier"]["name_or_path"]

    drafter_of("dflash", any_deep, tmp_path / "ours")
    words = ["drafter=dflash", "drafter.path=ours"]
    source = [f"target.path={deep_llama}", "target.weights=q4"]
    assert cli("quantize", *source, "output_dir=q4", defaults=False).status == 0
    assert "export.verifier=" in cli("export", "target.path=q4", *words, "output_dir=a").err
    cli("export", "target.path=q4", *words, "export.verifier=org/original", "output_dir=a")
    assert verifier_in("a") == "org/original"
    monkeypatch.setenv("HOME", str(deep_llama.parent))
    cli("export", *source, *words, "output_dir=b")
    assert verifier_in("b") == f"~/{deep_llama.name}"
