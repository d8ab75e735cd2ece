"""Tables that were published, estimated or written by hand."""

import json

import pytest
from support.doubles import decode
from support.tiny import LLAMA, random_weights

from drafters import SyntheticDrafter
from specdec import CostGate, CostTable, SpecdecError, expected_speedup

CSV = "rows,verify_ms,draft_ms\n1,10.5,\n2,11,1\n9,18,8\n"


def load(tmp_path, name, text):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return CostTable.load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.yaml", "verify_ms: {1: 10.5, 2: 11, 9: 18}\ndraft_ms: {1: 1, 8: 8}"),
        ("t.json", '{"verify_ms": {"1": 10.5, "2": 11, "9": 18}, "draft_ms": {"1": 1, "8": 8}}'),
        ("t.csv", CSV),
        ("t.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.csv", CSV.replace(",", "\t").encode("utf-16")),
        (
            "t.csv",
            ("Coûts\n\n" + CSV.replace(",", ";").replace(".", ",") + ";;\n").encode("cp1252"),
        ),
        ("T.CSV", CSV.replace("rows,verify_ms", " Rows ,Verify (ms)").replace("\n2,", "\n2.0,")),
    ],
    ids=range(7),
)
def test_a_written_table_reads_the_same_in_every_form(tmp_path, name, text):
    table = load(tmp_path, name, text)
    prices = table.prices("whichever")
    assert [prices.verify(rows, 5000) for rows in (1, 2, 5)] == [10.5, 11, 14]
    assert (table.kind, prices.draft(4, 5000), prices.extrapolated) == ("written", 4, False)
    table.save(tmp_path / "saved.json")
    assert CostTable.load(tmp_path / "saved.json") == table


@pytest.mark.parametrize("draft", ["", "draft_ms: {1: 1}", "draft_ms: {ngram: {1: 1}}"])
def test_a_written_time_to_catch_up_is_kept_however_drafts_are_priced(tmp_path, draft):
    table = load(tmp_path, "t.yaml", "verify_ms: {1: 20}\ncatch_up_ms: {100: 5000}\n" + draft)
    here = CostTable({}, {0: {1: 10}}, {"ngram": {0: {1: 1}}}, catch_up_ms={"ngram": {100: 7}})
    assert table.with_drafter("ngram", lambda: here).prices("ngram").catch_up(100) == 5000


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "a,b\n1,2", "no line names the columns"),
        ("t.csv", CSV + "4,fast,1", "line 5, verify_ms is 'fast'"),
        ("t.csv", CSV + "2,12,1", "line 5 gives 2 rows a second time"),
        ("t.csv", CSV + "4,12,5,1", "line 5 has more cells"),
        ("t.csv", "rows;verify_ms\n1;1,250", "two readings"),
        ("t.csv", "rows,verify_ms\n2,5", "no time for 1 row"),
        ("t.yaml", "verify_ms: {1: 1, 2.5: 3}", "whole numbers"),
        ("t.yaml", "verify_ms: {1: .nan}", "above 0"),
        ("t.yaml", "verify_ms: {1: 1}\nbucket: true", "unknown key 'bucket'"),
        ("t.yaml", "verify_ms: {1: 1}\nwhole_rounds: true\ndraft_ms: {1: 1}", "count it twice"),
        ("t.yaml", "roofline: {model: {}, bandwidth_gb_s: 1, tflops: 1}", "hidden_size"),
        ("t.yaml", "#" * 300_000, "over 256 KB"),
        ("t.csv", "rows;verify_ms\n1;310,5\n16;1.250", "line 3, verify_ms .* 1250 or 1.2500"),
        ("t.csv", "rows;verify_ms\n1;310\n16;1.250", "two readings"),
        ("t.csv", 'rows,verify_ms\n1,"310,5"\n16,1.250', "two readings"),
        ("t.csv", "rows,verify_ms\n1,1 2", "no number"),
        ("t.csv", CSV.replace("draft_ms", "Draft"), "unknown column 'Draft'"),
        ("t.csv", CSV.replace("draft_ms", ""), "unknown column ''"),
        ("t.csv", CSV + "# a comment\n#REF!,12,1", "line 6, rows is '#REF!'"),
        ("t.csv", CSV + "2,11,3", "line 5 gives 2 rows a second time"),
        ("t.csv", CSV.replace("10.5,", "10.5,1"), "1 row has no draft"),
        ("t.yaml", "verify_ms:\n  1: 2\n  4: 3\n  4: 9", "line 4 gives the key '4' a second"),
        ("t.yaml", "verify_ms: {1: 2, '1': 3}", "gives 1 a second time"),
        ("t.json", '{"verify_ms": {"1": 2, "1": 3}}', "key '1' twice"),
        ("t.yaml", "verify_ms: {1: 2, 016: 3}", "base 8"),
        ("t.yaml", "verify_ms: {1: 1:30}", "base 8 or 60"),
        ("t.yaml", "verify_ms: {1: 20,5}", "not a comma"),
        ("t.yaml", "verify_ms: {1: yes}", "no number"),
        ("t.yaml", "verify_ms: [20, 24]", "must map rows to times"),
        ("t.yaml", "verify_ms: {1: 1, 1e12: 2}", "whole numbers from 1 to"),
        ("t.yaml", "verify_ms: {1: 1}\nroofline: {}", "Keep one"),
        ("t.yaml", "verify_ms: {1: 1}\nnote: &a [*a]", "alias"),
    ],
    ids=range(32),
)
def test_a_bad_one_is_named(tmp_path, name, text, cause):
    with pytest.raises(SpecdecError, match=cause):
        load(tmp_path, name, text)


@pytest.mark.parametrize("cell", ["1,060.5", "1.060,5", "1\xa0060,5", "1060.5 ms", "1.0605E+3"])
def test_numbers_as_spreadsheets_write_them(tmp_path, cell):
    assert load(tmp_path, "t.csv", f"rows;verify_ms\n1;{cell}").step_ms == 1060.5


@pytest.mark.parametrize(
    "text",
    [
        ",rows,verify_ms,Notes\n0,1,1.250,cold\n1,2,3,",
        "rows\tverify_ms\n1\t1.250\n2\t3.0",
        "rows;verify_ms\n1;1,250\n2;3,0",
    ],
)
def test_the_rest_of_a_table_may_settle_a_decimal_mark(tmp_path, text):
    assert load(tmp_path, "t.csv", text).verify_ms == {0: {1: 1.25, 2: 3}}


def test_a_published_table_prices_whole_rounds_once():
    table = CostTable.load("m1-max")
    prices = table.prices("any drafter")
    whole = [prices.verify(rows, 9) + prices.draft(rows - 1, 9) for rows in (1, 2, 8, 12, 64)]
    assert whole == pytest.approx([1, 1.77, 2.05, 2.755, 12.8])
    assert expected_speedup(0.9, 7, prices) == pytest.approx(2.778, abs=1e-3)
    assert table.kind == "published"
    assert "mlx-bun" in table.note


def test_buckets_round_up_and_a_missing_drafter_keeps_its_share_of_a_step():
    measured = CostTable({}, {128: {1: 20.0}}, {"d": {128: {1: 2.0, 8: 16.0}}})
    prices = CostTable.load("1-or-64").with_drafter("d", lambda: measured).prices("d")
    assert [prices.verify(rows, 9) for rows in (1, 2, 64, 65)] == [1, 1.5, 1.5, 3]
    assert prices.draft(4, 9) == pytest.approx(0.4)


def test_a_roofline_is_bound_by_memory_and_then_by_arithmetic(tmp_path, llama):
    text = json.dumps(
        {"roofline": {"model": str(llama), "bandwidth_gb_s": 1, "tflops": 0.004, "bits": 8}}
    )
    table = load(tmp_path, "t.json", text)
    read = sum(
        w.size for name, w in random_weights(LLAMA, 0).items() if w.ndim > 1 and "embed" not in name
    )
    cache, attention = 128 * 2 * 2 * 32 * 2, 128 * 2 * 64 * 4
    assert table.kind == "estimate"
    assert table.verify_ms[128][1] == table.verify_ms[128][2] == pytest.approx((read + cache) / 1e6)
    assert table.verify_ms[128][32] == pytest.approx(32 * (2 * read + attention) / 4e6)


def test_a_table_from_elsewhere_runs_live_only_when_told(target):
    table = CostTable({"hardware": "other"}, {9: {1: 1.0, 9: 1.1}}, {"synthetic": {9: {8: 0.1}}})
    with pytest.raises(SpecdecError, match="foreign_costs"):
        decode(target, [1], SyntheticDrafter(), gate=CostGate(), costs=table)
    assert (
        decode(target, [1], SyntheticDrafter(), gate=CostGate(), costs=table.as_foreign())
        .rounds[0]
        .width
        > 4
    )
