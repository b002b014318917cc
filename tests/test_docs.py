import re
from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from qmetric_lightning.datamodules import MNISTDataModule
from qmetric_lightning.models import HybridClassifier

from qmetric_lightning import load_report

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# One worked example runs through these, in this order.
QUESTIONS = [
    ROOT / "docs" / f"{name}.md"
    for name in (
        "why-does-it-not-train",
        "does-the-quantum-part-matter",
        "will-it-work-on-a-device",
        "how-do-i-make-it-fast",
    )
]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run(pages):
    namespace = {"__name__": "__main__"}
    for page in pages:
        for block in python_blocks(page):
            exec(compile(block.replace("seeds=10", "seeds=2"), str(page), "exec"), namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_blocks(page) and page not in QUESTIONS],
    ids=lambda page: page.name,
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run([page])


@pytest.mark.slow
def test_the_worked_example_goes_as_its_pages_tell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run(QUESTIONS)
    failed = load_report("qmetric_logs/version_0")
    assert (failed.verdict.outcome, failed.findings[0].code) == ("not_learned", "encoding_wraps")
    assert names["result"].summary.startswith("Mended")
    assert names["report"].verdict.outcome == "learned"
    assert "worse" not in names["ablation"].verdicts.values()
    assert names["outlook"].score.value > 0.85


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.slow
def test_the_readmes_three_lines(tmp_path):
    (lines,) = re.findall(r"^```py\n(.*?)^```", PAGES[0].read_text("utf-8"), re.M | re.S)
    data = MNISTDataModule()
    data.setup()
    namespace = {
        "Trainer": partial(Trainer, max_epochs=2, default_root_dir=tmp_path),
        "model": HybridClassifier(),
        "train_loader": data.train_dataloader(),
        "val_loader": data.val_dataloader(),
    }
    exec(lines, namespace)
    assert len(namespace["qmetric"].report.history["qgn"]) == 2
