"""Whole models and drafters in the calibrated formats."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.architectures import ALL, GENERIC
from support.doubles import decode
from support.drafter_files import CASES, load_case, write_target
from support.tiny import oracle_logits, oracle_model, random_tokens, write_checkpoint

import specdec
from drafters import ModelDrafter
from specdec import SpecdecError
from specdec.calibration import models
from specdec.calibration.awq import scale_inputs
from specdec.calibration.recorder import Recorder
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.kernels import select_kernels
from specdec.loading.quantize import quantize
from specdec.target.build import open_target
from specdec.weights import Converter
from specdec.weights.formats.affine import Affine
from specdec.weights.statistics import Statistics

Q4, PROMPT = "q4-calibrated", random_tokens(40)


def logits(folder, weights=Q4, **options):
    return np.array(specdec.load_target(folder, weights=weights, **options).logits(PROMPT))


def error(found, exact):
    return np.square(found - exact).sum() / np.square(exact).sum()


def write_prompts(file, *prompts):
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return file


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A few inputs of each matrix are far larger than the rest, as in a trained model."""
    folder = write_checkpoint(tmp_path_factory.mktemp("uneven"))
    tensors, rng = mx.load(str(folder / "model.safetensors")), np.random.default_rng(0)
    for name in [name for name in tensors if "norm" in name]:
        tensors[name] *= mx.array(0.25 * rng.lognormal(0, 1, tensors[name].shape))
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    return folder


def test_a_model_that_was_saved_with_palettes_is_not_spoiled(uneven, tmp_path):
    quantize(str(uneven), "lut6", tmp_path / "saved", threads=1)
    exact = logits(tmp_path / "saved", "stored", threads=1)
    assert error(logits(tmp_path / "saved", "q8-calibrated", threads=1), exact) < 1e-3


@pytest.mark.parametrize("bits", [4, 6])
def test_it_loses_less_than_rounding_at_the_same_size(uneven, path, bits):
    exact, found = oracle_logits(uneven, PROMPT), []
    for name in (f"q{bits}", f"q{bits}-calibrated"):
        target = specdec.load_target(uneven, weights=f"{name}+embed_tokens:f32", kernels=path)
        found.append((error(np.array(target.logits(PROMPT)), exact), target.network.nbytes))
    (plain, size), (calibrated, own_size) = found
    assert calibrated < 0.6 * plain
    assert own_size == size


@pytest.mark.parametrize("config", [None, GENERIC["cohere2"]], ids=["tuned", "generic"])
def test_the_statistics_are_those_of_mlx_lms_inputs(llama, config, path, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path, config) if config else llama
    recorder = Recorder(select_kernels(path))
    target = open_target(find_checkpoint(folder), None, recorder.kernels, Converter("f32"))
    recorder.forget()
    target.logits(PROMPT)
    found = recorder.statistics(len(PROMPT)).by_path()

    model, seen, call = oracle_model(folder), {}, nn.Linear.__call__
    paths = {id(module): name for name, module in model.named_modules()}

    def spy(self, x):
        seen[paths[id(self)]] = np.square(x[0]).mean(axis=0)
        return call(self, x)

    monkeypatch.setattr(nn.Linear, "__call__", spy)
    model(mx.array([PROMPT]))
    assert len(seen) >= 14
    for name, expected in seen.items():
        np.testing.assert_allclose(found[name], expected, rtol=0.01)


def test_scaling_keeps_a_models_function(family):
    model, rng, importance = oracle_model(family), np.random.default_rng(0), {}
    before = {p: m.weight for p, m in model.named_modules() if isinstance(m, nn.Linear)}
    for name, weight in before.items():
        importance[name] = rng.lognormal(0, 3, weight.shape[1])
    scale_inputs(model, importance, lambda path: True)
    after = dict(model.named_modules())
    for name in [name for name in before if name.endswith(("q_proj", "gate_proj", "down_proj"))]:
        assert error(np.array(after[name].weight), np.array(before[name])) > 0.01
    assert error(np.array(model(mx.array([PROMPT]))[0]), oracle_logits(family, PROMPT)) < 1e-6


def check_saved(source, folder):
    quantize(str(source), Q4, folder, 2)
    expected = logits(source)
    np.testing.assert_array_equal(logits(folder, "stored"), expected)
    np.testing.assert_array_equal(logits(folder), expected)
    assert error(oracle_logits(folder, PROMPT), expected) < 0.02


def test_a_saved_model_is_the_one_made_on_load_and_mlx_lm_loads_it(family, tmp_path):
    check_saved(family, tmp_path / "m")


@pytest.mark.parametrize("name", ["granitemoe", "gemma3_text", "deepseek_v3"])
def test_so_it_is_with_experts_and_on_the_generic_path(name, tmp_path):
    check_saved(write_checkpoint(tmp_path / "source", ALL[name]), tmp_path / "m")


def test_speculation_is_identical(llama, relative, native_path):
    target = specdec.load_target(llama, weights=Q4, kernels=native_path)
    drafted = decode(target, PROMPT, ModelDrafter(relative, Q4))
    assert drafted.tokens == decode(target, PROMPT).tokens
    assert len(drafted.rounds) < len(drafted.tokens) - 1


@pytest.mark.parametrize("case", CASES)
def test_a_learned_drafter_has_statistics_for_its_matrices(case, tmp_path, monkeypatch):
    target, encode, uniform = specdec.load_target(write_target(tmp_path / "t")), Affine.encode, []

    def spy(self, weight, threads, importance=None):
        uniform.extend([] if importance is None else [np.ptp(importance) == 0])
        return encode(self, weight, threads, importance)

    monkeypatch.setattr(Affine, "encode", spy)
    drafter = load_case(case, tmp_path / "d", weights=Q4)
    assert decode(target, PROMPT, drafter).tokens == decode(target, PROMPT).tokens
    assert uniform.count(False) >= 5
    assert uniform.count(True) <= 2  # tables whose rows are only looked up


def test_a_later_load_measures_and_searches_nothing(llama, monkeypatch):
    first = logits(llama)
    monkeypatch.setattr(Recorder, "statistics", pytest.fail)
    monkeypatch.setattr(Affine, "encode", pytest.fail)
    np.testing.assert_array_equal(logits(llama), first)


def test_damaged_statistics_are_measured_again(llama, tmp_path, caplog):
    first = logits(llama)
    (file,) = (tmp_path / "cache/specdec/calibration").iterdir()
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    for _ in range(2):
        np.testing.assert_array_equal(logits(llama), first)
    assert caplog.text.count(f"{file} is damaged") == 1


def test_other_text_and_other_weights_get_no_stale_cache(tmp_path):
    folder, file = write_checkpoint(tmp_path / "m"), tmp_path / "p.jsonl"
    found = [specdec.load_target(folder, weights=Q4)]
    for text in ("aaaa", "Quite other words"):
        found.append(specdec.load_target(folder, weights=Q4, calibration=write_prompts(file, text)))
    found.append(specdec.load_target(write_checkpoint(folder, seed=1), weights=Q4))
    assert len({target.digest for target in found}) == 4
    assert len({np.array(target.logits(PROMPT)).tobytes() for target in found}) == 4


def test_shipped_statistics_serve_only_their_own_model(llama, relative, tmp_path, monkeypatch):
    first, digest = logits(llama), specdec.load_target(llama).digest
    (file,) = (tmp_path / "cache/specdec/calibration").iterdir()
    file.rename(tmp_path / f"{digest}.safetensors")
    monkeypatch.setattr(models, "SHIPPED", tmp_path)
    np.testing.assert_array_equal(logits(llama), first)
    assert not file.exists()
    logits(relative)
    assert len(list(file.parent.iterdir())) == 1


def test_the_shipped_statistics_are_whole():
    found = [Statistics.load(file).by_path() for file in models.SHIPPED.iterdir()]
    sizes = sorted(len(own["model.layers.0.mlp.down_proj"]) for own in found)
    assert sizes == [1536, 1536, 2560, 8192, 11008]  # the 135M's as published, and as trained


def test_what_cannot_be_calibrated_is_refused(llama, tmp_path):
    quantize(str(llama), "q4", tmp_path / "m", 2)
    with pytest.raises(SpecdecError, match="Give the unquantised model"):
        logits(tmp_path / "m")
    with pytest.raises(SpecdecError, match="q4 weights use no calibration text"):
        logits(llama, "q4", calibration=write_prompts(tmp_path / "p.jsonl", "Hi"))
    with pytest.raises(SpecdecError, match="absent"):
        logits(llama, calibration=tmp_path / "absent.txt")


def test_a_finished_run_is_stale_once_its_calibration_text_changes(cli, tmp_path, monkeypatch):
    words = f"target.weights={Q4}", "target.calibration=p.jsonl", "data.limit=1", "output_dir=out"
    write_prompts(tmp_path / "p.jsonl", "One text")
    assert cli("run", *words).status == 0
    assert "so skipped" in cli("run", *words, "skip_finished=true").out
    write_prompts(tmp_path / "p.jsonl", "Another text")
    monkeypatch.setattr("specdec.cli.build._loaded", {})  # as in a new process
    assert "Starting again" in cli("run", *words, "skip_finished=true").err
