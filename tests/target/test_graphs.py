import numpy as np
import pytest
from support.architectures import ALL
from support.config_cases import YARN
from support.doubles import decode
from support.rollback import check_rollback
from support.tiny import LLAMA, oracle_logits, random_tokens, write_checkpoint

import specdec
from drafters import ModelDrafter
from specdec import FixedGate, Rows, SpecdecError, load_target
from specdec.target.graphs.export import export_graph

CONFIGS = {name: ALL[name] for name in ("llama", "qwen2", "qwen3", "smollm3")}
CONFIGS["tied, with yarn"] = LLAMA | {"tie_word_embeddings": True, "rope_scaling": YARN}


def exported(source, folder):
    export_graph(str(source), "ncnn", folder)
    return folder


@pytest.fixture(scope="module")
def graph(llama, tmp_path_factory):
    return load_target(exported(llama, tmp_path_factory.mktemp("graph")), threads=1)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_mlx_lm(tmp_path, path, name):
    source, tokens = write_checkpoint(tmp_path / "source", CONFIGS[name]), random_tokens(300)
    target = load_target(exported(source, tmp_path / "graph"), kernels=path, threads=1)
    np.testing.assert_allclose(target.logits(tokens), oracle_logits(source, tokens), atol=1e-3)


@pytest.mark.parametrize(("prompt_length", "width", "passes"), [(3, 4, 1), (260, 5, 3)])
def test_state_after_rollback_equals_a_fresh_run(graph, prompt_length, width, passes):
    check_rollback(graph, prompt_length, width, passes, 1e-3)


def test_trees_and_fixed_rows_give_the_originals_tokens(graph, llama, relative):
    prompt, gate = random_tokens(9), FixedGate(3, nodes=8)
    expected = decode(load_target(llama, weights="f32"), prompt, max_tokens=60).tokens
    for target in (graph, load_target(graph.name, rows=[1, 16], threads=1)):
        assert (
            decode(target, prompt, ModelDrafter(relative), gate=gate, max_tokens=60).tokens
            == expected
        )


def test_a_fork_past_a_trees_rejected_rows_is_independent(graph):
    graph.forward([Rows(cache := graph.new_cache(), [1, 2, 3, 4], parents=[-1, 0, 0, 2])])
    cache.commit([0, 2, 3])
    short, whole = cache.fork(2), cache.fork()
    for own, text in ((short, [1, 3, 9]), (whole, [1, 3, 4, 8]), (cache, [1, 3, 4, 7])):
        graph.prefill(own, text[-1:])
    for own, text in ((short, [1, 3, 9]), (whole, [1, 3, 4, 8]), (cache, [1, 3, 4, 7])):
        found = graph.prefill(own, [5], logits=1).logits
        np.testing.assert_allclose(found, graph.logits([*text, 5], 1), atol=1e-4)


def test_the_commands(cli, llama):
    words = ["export.format=ncnn", f"target.path={llama}", "output_dir=graph"]
    assert "target.path=graph" in cli("export", *words, defaults=False).out
    assert cli("run", "target.path=graph", "data.limit=2", "output_dir=run").status == 0
    assert specdec.load_runs("run").runs.identical.item() == 1
    done = cli("check", "target.path=graph", "drafter=synthetic", "prompt=hi", "costs=m1-max")
    assert "within 0.00% of those of one pass" in done.out and done.status == 0


@pytest.mark.parametrize("name", ["granite", "sliding llama", "qwen3_5", "gpt2"])
def test_what_a_graph_cannot_express_is_refused(tmp_path, name):
    with pytest.raises(SpecdecError, match="cannot be exported, since it"):
        exported(write_checkpoint(tmp_path / "source", ALL[name]), tmp_path / "graph")


def test_options_that_would_be_ignored_are_refused(graph):
    for options in ({"weights": "q4"}, {"kv_bits": 8}):
        with pytest.raises(SpecdecError, match="runs as it is"):
            load_target(graph.name, **options)
    with pytest.raises(SpecdecError, match="no tap 0"):
        graph.prefill(graph.new_cache(), [1], [0])


@pytest.mark.parametrize("name", ["decoder.ncnn.bin", "decoder.ncnn.param"])
def test_a_file_that_is_cut_off_is_refused(llama, tmp_path, capfd, name):
    file = exported(llama, tmp_path) / name
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(SpecdecError, match=f"{name} is missing or damaged"):
        load_target(tmp_path)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["decoder.ncnn.bin", "model.safetensors"])
def test_so_is_one_with_a_zeroed_block(llama, tmp_path, name):
    file = exported(llama, tmp_path) / name
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    with pytest.raises(SpecdecError, match=f"{name} is missing or damaged"):
        load_target(tmp_path)
