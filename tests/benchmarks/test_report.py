"""From figures to tables. The figures here are made up."""

import json

import pytest

from tests.benchmarks import pages, report, results, tables
from tests.benchmarks.__main__ import main, parse

MIB = 2**20


def timed(*seconds, gap=0.0):
    return {"seconds": seconds, "ddp_seconds": [1.0, 2.0, 4.0], "loss_gap": gap}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "results.json"
    results.begin(parse(["--results", str(path)]))
    return path


def test_steps_are_paired_with_those_of_their_own_round():
    text = tables.times({"host": {"stage1": timed(3, 1.6, 2), "stage2": timed(0.95, 1.9, 3.8)}})
    assert "| stage 1 | 0.80 (0.65 to 1.90) |" in text
    assert "| stage 2 | 0.95 (0.95 to 0.95) |" in text


def test_memory_is_in_mebibytes_under_each_malloc():
    sizes = {"fsdp2": (9, 4), "stage2": (7, 6)}
    peaks = {name: {"default": a * MIB, "lean": b * MIB} for name, (a, b) in sizes.items()}
    text = tables.memory({"memory": peaks})
    assert "| FSDP2 | 3 | 9 | 4 |" in text
    assert "| stage 2 | 2 | 7 | 6 |" in text


def test_growth_and_traffic_are_ratios():
    def size(seconds, peak):
        figures = {"seconds": seconds, "peak_bytes": peak, "wrap_seconds": 1.5}
        return {"parameters": 1, "tensors": 1, **figures}

    sizes = {"narrow": size(1, 1), "wide": size(11, 9), "shallow": size(2, 2), "deep": size(4, 24)}
    expected = "| 11.0 | 9.0 | 2.0 | 12.0 | 1.50 s |"
    assert expected in tables.scaling({"scaling": {"stage1": sizes}})
    sent = {"2": {"formula": 100, "counted": 100, "written": 150}}
    assert "1.000, 1.500" in tables.traffic({"traffic": {"stage1": sent}})


@pytest.mark.parametrize("gap", [0.01, float("nan")])
def test_a_loss_that_differs_from_ddps_fails_the_run(path, gap):
    results.add(path, "host", "fsdp2", timed(1, 1, 1, gap=gap))
    with pytest.raises(SystemExit, match="the loss of fsdp2"):
        report.publish(path)


def test_partial_runs_merge_into_the_page(path, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n{}\nstale\n{}\nafter\n".format(*pages.marks("benchmark")))
    results.add(path, "host", "stage1", timed(9, 9, 9))
    results.add(path, "link", "stage2", timed(2, 4, 8))
    results.add(path, "host", "stage1", timed(1, 2, 4))
    main(["report", "--results", str(path), "--page", str(page)])
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "| stage 1 | 1.00 (" in text and "| stage 2 |  | 2.00 (" in text
    assert (tmp_path / report.PICTURE).read_bytes().startswith(b"\x89PNG")


def test_figures_from_other_conditions_are_not_mixed_in(path):
    before = json.loads(path.read_text())
    with pytest.raises(SystemExit, match="tokens was 128"):
        main(["host", "--rows", "2", "--results", str(path)])
    assert json.loads(path.read_text()) == before
