import numpy as np
import pytest
from support.architectures import ALL
from support.doubles import decode
from support.tiny import random_tokens, write_checkpoint

import specdec
from drafters import ModelDrafter, SyntheticDrafter
from specdec import FixedGate, SpecdecError, load_target
from specdec.analysis.methods import find_methods
from specdec.costs import CostTable
from specdec.costs.store import cost_key


def spy_on_rows(monkeypatch, target):
    inner, counts = target.network.inner, []
    call = type(inner).__call__

    def counting(self, batch):
        if self is inner:
            counts.append(len(batch.tokens))
        return call(self, batch)

    monkeypatch.setattr(type(inner), "__call__", counting)
    return counts


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3_5", "gpt2", "mamba"])
def test_every_pass_has_a_listed_count_and_the_tokens_stay(tmp_path, path, monkeypatch, name):
    folder, prompt = write_checkpoint(tmp_path, ALL[name]), random_tokens(37)
    held = load_target(folder, weights="f32", kernels=path, rows=[16, 1])
    expected = decode(load_target(folder, weights="f32", kernels=path), prompt).tokens
    counts = spy_on_rows(monkeypatch, held)
    assert decode(held, prompt, SyntheticDrafter(0.6)).tokens == expected
    assert set(counts) == {1, 16}


def test_a_tree_wider_than_the_widest_count_is_cut(llama, relative, target):
    held = load_target(llama, weights="f32", kernels=target.kernels.name, rows=[4])
    result = decode(held, [1, 2, 3], ModelDrafter(relative), gate=FixedGate(3, nodes=9))
    assert result.tokens == decode(target, [1, 2, 3]).tokens
    assert max(round.rows for round in result.rounds) == 10
    taps = [own.prefill(own.new_cache(), random_tokens(9), [0], 6) for own in (held, target)]
    np.testing.assert_allclose(taps[0].taps[0], taps[1].taps[0], atol=1e-4)
    np.testing.assert_allclose(taps[0].logits, taps[1].logits, atol=1e-4)


def test_padding_stops_at_the_end_of_the_context(tmp_path):
    folder, prompt = write_checkpoint(tmp_path, ALL["gpt2"]), random_tokens(250)
    held, free = load_target(folder, rows=[64]), load_target(folder)
    assert decode(held, prompt).tokens == decode(free, prompt).tokens


def test_its_cost_table_is_its_own(llama):
    held, free = load_target(llama, rows=[1, 64]), load_target(llama)
    for one, other in ((held, free), (free, held)):
        with pytest.raises(SpecdecError, match="rows="):
            CostTable(cost_key(one), {8: {1: 1.0}}, {}).check_fits(cost_key(other))


@pytest.mark.parametrize("rows", [[0], [1, 2.5], "64", [5000], [True]])
def test_bad_counts_are_refused(llama, rows):
    with pytest.raises(SpecdecError, match="rows must list counts"):
        load_target(llama, rows=rows)


def test_a_report_tells_them_apart(cli):
    for folder, rows in (("held", "[1,8]"), ("free", "null")):
        done = cli("run", f"target.rows={rows}", "data.limit=1", f"output_dir=runs/{folder}")
        assert ("passes of 1 or 8 rows" in done.out + done.err) == (folder == "held")
    methods = find_methods(specdec.load_runs("runs"))
    assert ["rows=[1, 8]" in method.label for method in methods] == [False, True]
