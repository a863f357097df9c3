import json
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

from prefect_training import benchmarks
from prefect_training.benchmarks import charts, heatmaps
from prefect_training.benchmarks.command import main
from prefect_training.errors import InvalidInput
from prefect_training.reporting.figures import figure
from tests.benchmarks.samples import copy_folder, links, noisy_rates


@pytest.fixture
def figures(monkeypatch):
    """Every figure that is drawn, by its file's stem."""
    drawn = {}

    @contextmanager
    def recorded(path, size):
        with figure(path, size) as drawn[path.stem]:
            yield drawn[path.stem]

    for module in (charts, heatmaps):
        monkeypatch.setattr(module, "figure", recorded)
    return drawn


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_the_heatmap(tmp_path, figures):
    rates = noisy_rates(16, slow_node=11)
    low, high = np.nanmin(rates), np.nanmax(rates)
    np.fill_diagonal(rates, 900)
    rates[2, 5] = rates[7, 1] = np.nan
    benchmarks.write_report(benchmarks.read(copy_folder(tmp_path / "in", rates)), tmp_path / "out")
    (drawn,) = figures.values()
    axes, bar = drawn.axes
    assert drawn.get_suptitle() == "copy 4e: throughput, 1 GiB"
    assert (axes.get_ylabel(), axes.get_xlabel()) == ("Source Node", "Destination Node")
    assert bar.get_ylabel() == "Throughput (GiB/s)"
    assert "2 of 256 pairs not measured" in axes.get_title()
    ticks = sorted(axes.get_yticklabels(), key=lambda label: label.get_position()[1])
    assert texts(ticks) == [str(node) for node in range(16)]
    assert texts(label for label in ticks if label.get_color() == heatmaps.ALARM) == ["11"]
    cells = {
        (int(text.get_position()[1]), int(text.get_position()[0])): text.get_text() for text in axes.texts
    }
    assert cells == {(s, d): f"{rates[s, d]:.1f}" for s, d in np.argwhere(np.isfinite(rates))}
    assert axes.collections[0].get_clim() == pytest.approx((low, high))


@pytest.mark.parametrize("nodes", [2, 17, 128])
def test_labels_do_not_overlap_and_small_values_keep_their_digits(tmp_path, figures, nodes):
    benchmarks.write_report(links(noisy_rates(nodes) / 9000), tmp_path)
    axes = figures["copy-bandwidth"].axes[0]
    assert len(axes.get_xticklabels()) == nodes
    for labels in (axes.get_xticklabels(), axes.get_yticklabels(), axes.texts[:nodes]):
        boxes = [label.get_window_extent().padded(-1) for label in labels]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert all(len(text.lstrip("0.")) >= 3 for text in texts(axes.texts))


def test_sizes_variants_and_runs_get_their_own_plots(tmp_path, figures):
    for suffix in ("1gib-4e", "1mib-4e", "1gib-1e"):
        copy_folder(tmp_path / "monday", noisy_rates(2), suffix)
    copy_folder(tmp_path / "tuesday", noisy_rates(2), "1gib-1e")
    benchmarks.write_report(benchmarks.read(tmp_path), tmp_path / "out", image_format="svg")
    assert {path.stem for path in tmp_path.glob("out/*.svg")} == {
        "copy-4e-throughput-1-gib",
        "copy-4e-throughput-1-mib",
        "copy-4e-bandwidth-by-size",
        "copy-1e-throughput-1-gib-monday",
        "copy-1e-throughput-1-gib-tuesday",
    }
    assert texts(figures["copy-4e-bandwidth-by-size"].axes[0].get_xticklabels()) == ["1 GiB", "1 MiB"]


def test_sweeps_and_single_values_against_a_baseline(tmp_path, figures):
    names = {"benchmark": ["<b>$ping$"] * 3 + ["barrier"], "metric": "latency", "unit": "us"}
    before = pd.DataFrame({**names, "size_bytes": [0, 8, 1024, None], "value": [1.0, 2, 90, 40]})
    now = before.assign(value=[1.0, 2, 180, 50])
    plots = benchmarks.write_report(now, tmp_path, benchmarks.judge(now, before))
    assert list(figures["b-ping-time-by-size"].axes[0].lines[0].get_ydata()) == [1, 2, 180]
    assert list(figures["change-in-b-ping"].axes[0].lines[0].get_ydata()) == [0, 0, 100]
    assert texts(figures["change-in-single-values"].axes[0].texts) == ["+25.0%"]
    page = plots.page.read_text()
    assert page.count('src="data:image/png') == 3
    assert "<b>" not in page


def test_the_command_reports_and_its_output_is_the_next_baseline(tmp_path, capsys):
    good = copy_folder(tmp_path / "good", noisy_rates(4, noise=0.01))
    for _ in range(2):
        main([str(good), "--output", str(good / "plots"), "--strict"])
        assert "Read 12 values" in capsys.readouterr().out
    bad = copy_folder(tmp_path / "bad", noisy_rates(4, 1, 0.01, slow_node=2))
    (bad / "copy-n0ton1-1gib-4e.json").write_text("{")
    options = ["--baseline", str(good / "plots"), "--node-names", "a,b,c,d", "--fail-on-regression"]
    with pytest.raises(benchmarks.BenchmarkRegression, match="6 of 11 values regressed"):
        main([str(bad), "--output", str(tmp_path / "out"), *options])
    assert "copy-n0ton1-1gib-4e.json: is corrupt" in capsys.readouterr().err
    assert "copy-n0ton1-1gib-4e.json: is corrupt" in (tmp_path / "out/report.html").read_text()
    assert json.loads((tmp_path / "out/verdict.json").read_text())["exclude_nodes"] == ["c"]


def test_the_command_needs_no_prefect_and_draws_the_breakdown(tmp_path):
    check = "import sys, prefect_training.cli as cli; cli.main(); assert 'prefect' not in sys.modules"
    arguments = ["plot", copy_folder(tmp_path / "in", noisy_rates(2)), "--breakdown"]
    subprocess.run([sys.executable, "-c", check, *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "plots/copy-4e-breakdown.png").exists()


def test_bad_options_are_explained(tmp_path):
    table = links(noisy_rates(2))
    with pytest.raises(InvalidInput, match="no colour map 'Grens'"):
        benchmarks.write_report(table, tmp_path, colormap="Grens")
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInput, match="Choose another output folder"):
        benchmarks.write_report(table, tmp_path / "file")
    with pytest.raises(InvalidInput, match="no values"):
        benchmarks.write_report(table[:0], tmp_path)


@pytest.mark.parametrize("name", ["benchmarks.csv", "changes.csv"])
def test_a_table_of_the_user_s_is_not_overwritten(tmp_path, name):
    text = "source,destination,value,comment\n0,1,11.8,new cable\n1,0,12.1,\n"
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=f"{name} .*Choose another output folder"):
        main([str(tmp_path), "--output", str(tmp_path)])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_links_that_are_nearly_equal_look_alike(tmp_path, figures):
    benchmarks.write_report(links(np.array([[np.nan, 100.0], [100.2, np.nan]])), tmp_path)
    shade = figures["copy-bandwidth"].axes[0].collections[0].norm
    assert shade(100.2) - shade(100.0) < 0.05


@pytest.mark.parametrize("image_format", ["png", "svg"])
def test_a_reused_folder_loses_its_old_plots_and_keeps_the_users_pictures(tmp_path, image_format):
    table = links(noisy_rates(2))
    (old,) = benchmarks.write_report(table, tmp_path, image_format=image_format).images
    (kept := old.with_stem("last-week")).write_bytes(old.read_bytes())
    (new,) = benchmarks.write_report(table.assign(benchmark="other"), tmp_path).images
    assert {*tmp_path.glob("*.png"), *tmp_path.glob("*.svg")} == {kept, new}
