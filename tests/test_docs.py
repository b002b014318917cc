import re
from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from qmetric_lightning.datamodules import MNISTDataModule
from qmetric_lightning.models import HybridClassifier

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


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
