"""Tables and the report, from run folders with chosen results."""

import copy
import csv
import re
import shutil

import pytest
from toys import TINY

import offrl
from offrl.files import write_json
from offrl.runs import RunFolder
from offrl.study.results import read_comparison
from offrl.study.verdicts import changes_from_dense, verdicts_of


@pytest.fixture(scope="module")
def real_run(tank_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    options = {"env": "Tank-v0", "reference_returns": (-100, 0), "settings": TINY["bc"]}
    offrl.train("bc", tank_file, out=out, steps=25, **options)
    return RunFolder(out)


@pytest.fixture
def add(real_run, tmp_path):
    def add(algorithm, scores, reward="dense", data=(), task=(), settings=(), episodes=10):
        for seed, score in enumerate(scores):
            record = copy.deepcopy(real_run.record()) | {"algorithm": algorithm, "seed": seed}
            record["reward"]["name"] = reward
            for key, changes in (("data", data), ("task", task), ("settings", settings)):
                record[key].update(changes)
            folder = RunFolder(tmp_path / f"run-{len(list(tmp_path.iterdir())):03}")
            folder.path.mkdir()
            write_json(folder.record_file, record)
            if score is None:
                folder.fail("it <b>broke</b>")
            else:
                mean = score - 100
                result = {"score": score, "return_mean": mean, "returns": [mean] * episodes}
                folder.finish(real_run.result() | result)

    return add


def test_the_verdict_names_a_winner_only_when_seeds_allow(add, tmp_path):
    add("dt", [90, 91, 92])
    add("iql", [50, 52, 54])
    add("dt", [60, 70, 80], "sparse")
    add("iql", [45, 65, 85], "sparse")
    comparison = offrl.write_report(tmp_path)
    assert [each.headline for each in verdicts_of(comparison)] == [
        "dt is best",
        "Too close to call",
    ]
    assert [each.estimate.value for each in changes_from_dense(comparison)] == [-21, 13]
    assert "| **91.0 ± 1.0** [88.5, 93.5] | 52.0 ± 2.0 " in (tmp_path / "results.md").read_text()
    assert r"\textbf{91.0 $\pm$ 1.0} & 52.0 $\pm$ 2.0" in (tmp_path / "results.tex").read_text()
    page = (tmp_path / "report.html").read_text()
    assert page.count('src="data:image/svg') == page.count("src=") == 6
    assert set(re.findall(r'href="(.*?)"', page)) <= {
        f"#{i}" for i in re.findall(r'id="(.*?)"', page)
    }


def test_neither_more_episodes_nor_copied_runs_narrow_an_interval(add, tmp_path):
    add("dt", [60, 70, 80], episodes=1000)
    shutil.copytree(tmp_path / "run-000", tmp_path / "copy")
    assert read_comparison(tmp_path).cell("tank", "dense", "dt").values == [60, 70, 80]


def test_unlike_runs_are_never_pooled(add, tmp_path):
    add("dt", [1, 2])
    add("dt", [3, 4], settings={"steps": 50})
    add("dt", [5, 6], data={"hash": "f" * 64})
    add("dt", [7, 8], task={"env": "Tank-v1"})
    comparison = read_comparison(tmp_path)
    assert comparison.methods == ["dt steps=25", "dt steps=50"]
    cells = [seeds for row in comparison.rows for seeds in comparison.scored(*row).values()]
    assert sorted(cells) == [[1, 2], [3, 4], [5, 6], [7, 8]]


def test_without_references_returns_are_raw_and_stay_out_of_aggregates(add, tmp_path):
    add("dt", [60, 70], task={"reference_returns": None})
    comparison = offrl.write_report(tmp_path)
    assert "| raw return | -35.0 ± 7.1" in (tmp_path / "results.md").read_text()
    assert comparison.across_datasets("dense") == {}


def test_failures_show_and_users_text_stays_text(add, tmp_path):
    name = "=cmd|<script>$x^$ 50%_\\input{a}"
    add("dt", [60, None, 80], data={"name": name})
    add("iql", [None], data={"name": name})
    offrl.write_report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "2 runs failed" in page
    assert "it &lt;b&gt;broke" in page
    assert "<script>" not in page
    assert str(tmp_path) not in page
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["done", "failed", "done", "failed"]
    assert (rows[0]["dataset"], rows[0]["return_mean"], rows[1]["score"]) == (f"'{name}", "-40", "")
    assert r"50\%\_\textbackslash{}input\{a\}" in (tmp_path / "results.tex").read_text()
    assert r"=cmd\|\<script\>" in (tmp_path / "results.md").read_text()
