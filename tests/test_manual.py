"""What the manual says of the project holds."""

import ast
import re
from pathlib import Path

import pytest
from toys import tank_arrays, worked_example

import offrl
from offrl import algorithms

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def test_the_worked_example_is_short_and_learns(monkeypatch, tmp_path):
    monkeypatch.setattr(algorithms, "_REGISTRY", dict(algorithms._REGISTRY))
    code = worked_example()
    assert len(code.splitlines()) < 80
    exec(code, {"__name__": __name__})
    data = offrl.Dataset.from_arrays(**tank_arrays())
    offrl.train("above-average", data, out=tmp_path)
    assert data.returns.mean() < -1000
    assert offrl.evaluate(offrl.load_policy(tmp_path), "Tank-v0").return_mean > -500
    del algorithms._REGISTRY["above-average"]
    with pytest.raises(offrl.OffrlError, match="register_algorithm before you open"):
        offrl.load_policy(tmp_path)


def test_the_results_page_is_what_the_committed_results_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "results")
    import page

    assert page.PAGE.read_text() == page.text()


def test_the_api_reference_is_what_the_docstrings_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import api_reference

    assert api_reference.PAGE.read_text() == api_reference.text()


def test_a_claim_holds_only_if_every_interval_is_on_its_side(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "results")
    from claims import judged

    above, across, below = [9, 10, 11], [-5, 1, 10], [-9, -10, -11]
    for other, verdict in ((above, "held"), (across, "too close"), (below, "did not hold")):
        assert verdict in judged("", "", {"a": above, "b": other})[1]


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page.name, file, anchor)


def test_imports_point_only_up_the_architectures_table():
    cells = re.findall(r"^\| (`.*?) \|", (DOCS / "architecture.md").read_text(), re.M)
    order, source = re.findall(r"`(\w+)/?`", " ".join(cells)), ROOT / "src" / "offrl"
    for file in source.rglob("*.py"):
        if (own := file.relative_to(source).parts[0].removesuffix(".py")).startswith("_"):
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("offrl"):
                for used in node.module.split(".")[1:2] or [each.name for each in node.names]:
                    assert order.index(used) <= order.index(own), f"{file} imports {used}"
