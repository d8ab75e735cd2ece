"""Where there is Core ML these run on it, and elsewhere on the evaluator."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support.architectures import ALL
from support.doubles import decode
from support.rollback import check_rollback
from support.tiny import oracle_logits, random_tokens, write_checkpoint

from drafters import ModelDrafter
from specdec import FixedGate, Rows, SpecdecError, load_target
from specdec.engine.scheduler import cache_size
from specdec.target.graphs import Asked
from specdec.target.graphs.export import export_graph

pytest.importorskip("coremltools", reason="it has no build for this machine")

import coremltools as ct
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, types

from specdec.target.graphs.coreml import evaluator
from specdec.target.graphs.coreml import graph as runtime

HALF = 0.1  # float16 moves these models' logits, which reach 6, by about 0.03
WEIGHTS = "decoder.mlpackage/Data/com.apple.CoreML/weights/weight.bin"


def exported(source, folder, weights="stored", rows=(1, 8)):
    export_graph(str(source), "coreml", folder, asked=Asked(weights, rows, 64))
    return folder


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    return exported(llama, tmp_path_factory.mktemp("package"))


@pytest.fixture(scope="module")
def graph(folder):
    return load_target(folder, threads=1)


@pytest.fixture(scope="module")
def palettes(llama, tmp_path_factory):
    """The 128 channels of `up_proj` leave a last group of 8."""
    weights = "lut4+up_proj:lut6g24"
    return weights, exported(llama, tmp_path_factory.mktemp("palettes"), weights, rows=(4,))


@pytest.fixture
def off_a_mac(monkeypatch):
    monkeypatch.setattr("platform.mac_ver", lambda: ("", ("", "", ""), ""))


def test_logits_match_mlx_lm_through_both_functions(folder, llama, path):
    target, tokens = load_target(folder, kernels=path, threads=1), random_tokens(41)
    np.testing.assert_allclose(target.logits(tokens), oracle_logits(llama, tokens), atol=HALF)


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "smollm3"])
def test_so_they_do_with_biases_norms_of_heads_and_layers_with_no_rope(tmp_path, name):
    source, tokens = write_checkpoint(tmp_path / "source", ALL[name]), random_tokens(20)
    target = load_target(exported(source, tmp_path / "graph", rows=(16,)), threads=1)
    np.testing.assert_allclose(target.logits(tokens), oracle_logits(source, tokens), atol=HALF)


@pytest.mark.parametrize("scale", [0, 1e-3, 5e3])
def test_a_norm_holds_where_squares_leave_float16(graph, llama, scale):
    x, ours = mx.random.normal((3, 64), key=mx.random.key(0)) * scale, load_target(llama, threads=1)
    found, expected = (
        target.forward([Rows(target.new_cache(), [1, 2, 3], embeddings=x)])[0].logits
        for target in (graph, ours)
    )
    np.testing.assert_allclose(found, expected, atol=HALF, equal_nan=False)


def test_palettes_are_our_own_and_functions_share_their_weights(palettes, folder, llama):
    (weights, packed), tokens = palettes, random_tokens(20)
    ours = load_target(llama, weights=f"{weights}+embed_tokens:f32+lm_head:f32", threads=1)
    found = load_target(packed, threads=1).logits(tokens)
    np.testing.assert_allclose(found, ours.logits(tokens), atol=HALF)
    assert np.abs(found - oracle_logits(llama, tokens)).max() > 3 * HALF
    count = 2 * (3 * 64 * 128 + 3 * 64 * 64)  # the layers' weights
    assert (packed / WEIGHTS).stat().st_size < count < (folder / WEIGHTS).stat().st_size / 2
    assert (folder / WEIGHTS).stat().st_size < 2.1 * count


def test_the_evaluators_operators_are_coremltools_own(palettes):
    """Each is built again on random constants, whose result coremltools infers."""
    (function,) = evaluator.read_functions(palettes[1] / runtime.PACKAGE).values()
    rng, values, checked = np.random.default_rng(0), {}, set()

    def value_of(var):
        if var.val is not None:
            return var.val
        return values.setdefault(var, rng.uniform(0.1, 1, var.shape).astype(np.float16))

    def plain(given):
        value = list(map(value_of, given)) if isinstance(given, list | tuple) else value_of(given)
        return bool(value) if isinstance(value, np.bool_) else value

    for op in function.operations:
        if op.op_type.startswith("constexpr_"):
            expected = [values.setdefault(op.outputs[0], op.materialized_val_inference())]
        elif op.op_type == "silu":  # coremltools infers no value for this
            expected = [value_of(op.x) / (1 + np.exp(-value_of(op.x)))]
        elif op.op_type in evaluator.MOVES | evaluator.ARITHMETIC:
            with Function({"unused": mb.placeholder((1,), types.fp16)}, ct.target.iOS18):
                built = getattr(mb, op.op_type)(**{k: plain(v) for k, v in op.inputs.items()})
            expected = [var.val for var in (built if isinstance(built, list | tuple) else [built])]
        else:
            continue
        np.testing.assert_allclose(evaluator.evaluate(op, value_of), expected, rtol=0.01, atol=0.01)
        checked.add(op.op_type)
    assert checked == {*evaluator.MOVES, *evaluator.ARITHMETIC}


def test_state_after_rollback_equals_a_fresh_run(graph):
    check_rollback(graph, 9, 3, passes=2, atol=HALF if graph.is_timed else 1e-4)


def test_trees_give_plain_tokens_up_to_the_contexts_end(folder, relative, off_a_mac):
    """They write far more rows than there are slots, so rejected ones must be used again."""
    target, prompt, gate = load_target(folder, threads=1), random_tokens(9), FixedGate(3, nodes=15)
    plain = decode(target, prompt, max_tokens=99)
    drafted = decode(target, prompt, ModelDrafter(relative), gate=gate, max_tokens=99)
    assert (drafted.tokens, drafted.finish_reason) == (plain.tokens, "context")
    assert sum(round.rows for round in drafted.rounds) > 2 * target.graph.capacity


def test_a_servers_budget_counts_the_whole_state(graph):
    assert cache_size(graph)(1) == cache_size(graph)(64) == 2 * 2 * (2 * 2 * 128 * 16)


def test_a_pass_with_no_room_is_refused(graph):
    with pytest.raises(SpecdecError, match=r"128 slots, .* export\.context"):
        graph.forward([Rows(graph.new_cache(), [1] * 129, parents=[-1] * 129)])


def test_a_rejected_rows_overflow_does_no_harm(graph):
    graph.prefill(cache := graph.new_cache(), [1, 2])
    (spoilt,) = graph.forward([Rows(cache, [3], embeddings=mx.full((1, 64), 1e5))])
    assert not mx.isfinite(spoilt.logits).any()
    cache.rollback()
    found = graph.prefill(cache, [3], logits=1).logits
    np.testing.assert_allclose(found, graph.logits([1, 2, 3], 1), atol=HALF, equal_nan=False)


def test_the_evaluator_is_labelled_and_gives_no_timings(cli, llama, off_a_mac):
    words = ["export.format=coreml", "target.weights=q8", "target.rows=4", "export.context=99"]
    done = cli("export", *words, f"target.path={llama}", "output_dir=graph", defaults=False)
    assert "for coreml, in float16" in done.out and not done.err
    done = cli("generate", "target.path=graph", "prompt=hi", "output_dir=answer")
    assert "graph of 4 rows, run by specdec's evaluator" in done.err
    assert "not timed" in done.err and "a second" not in done.err
    record = json.loads(Path("answer/generation.json").read_text())
    assert record["prefill_seconds"] is record["rounds"][0]["verify_ms"] is None
    for command, *more in (["run"], ["run", "costs=m1-max"], ["tune"], ["recommend"]):
        done = cli(command, "target.path=graph", *more, *["prompt=hi"] * (command != "tune"))
        assert done.status and "gives no timings" in done.err
    done = cli("check", "target.path=graph", "drafter=synthetic", "prompt=hi")
    assert "The check passed." in done.out and "in ms" not in done.out


@pytest.mark.parametrize("shares_state", [True, False])
def test_the_check_finds_whether_a_macs_functions_share_a_state(
    cli, folder, monkeypatch, shares_state
):
    compilations = []

    def compile_model(package, destination):
        compilations.append(package)
        return shutil.copytree(package, destination)

    def compiled_model(path, compute_units, function_name):
        function = evaluator.load_functions(folder / runtime.PACKAGE)[function_name]
        if not shares_state:
            predict, own = function.predict, function.make_state()
            function.predict = lambda data, state: predict(data, own)
        return function

    monkeypatch.setattr("platform.mac_ver", lambda: ("15.1", ("", "", ""), "arm64"))
    monkeypatch.setattr(ct.utils, "compile_model", compile_model)
    monkeypatch.setattr(ct.models, "CompiledMLModel", compiled_model)
    copy = shutil.copytree(folder, Path("copy").absolute())  # a command keeps its last target
    done = cli("check", f"target.path={copy}", "drafter=synthetic", "prompt=hi", "costs=m1-max")
    assert "run by Core ML" in done.out and "of the evaluator's" in done.out
    assert (done.status == 0) == shares_state == ("logits are far from" not in done.out)
    assert load_target(folder, threads=1).is_timed and len(compilations) == 1


def test_a_bad_format_is_refused_before_the_folder_is_claimed(llama, tmp_path):
    with pytest.raises(SpecdecError, match="No matrix matches"):
        exported(llama, tmp_path / "graph", "lut4+nothing:lut6")
    assert not (tmp_path / "graph").exists()


def test_a_package_comes_whole_from_the_hub_and_is_only_read(graph, folder, mock_hub):
    mock_hub.publish(folder)
    target = load_target("owner/model", threads=1)
    assert target.digest == graph.digest
    times = [file.stat().st_mtime_ns for file in folder.rglob("*")]
    np.testing.assert_array_equal(target.logits([1, 2]), load_target(folder).logits([1, 2]))
    assert times == [file.stat().st_mtime_ns for file in folder.rglob("*")]


@pytest.mark.parametrize("name", [WEIGHTS, "decoder.mlpackage/Manifest.json"])
def test_a_damaged_package_is_refused(folder, tmp_path, name):
    file = shutil.copytree(folder, tmp_path / "copy") / name
    file.write_bytes(file.read_bytes()[:-64] + bytes([1] * 64))
    with pytest.raises(SpecdecError, match=f"{name} is missing or damaged"):
        load_target(tmp_path / "copy")
