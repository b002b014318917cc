from pathlib import Path

import pytest

from qmetric_lightning import functional
from qmetric_lightning.catalog import CATALOG

REFERENCE = (Path(__file__).parents[1] / "docs" / "metrics.md").read_text(encoding="utf-8")
DEFINED_ELSEWHERE = ("expressibility_kl", "expressibility_kl_haar_bins", "entangling_capability")


def test_the_references_overview_is_the_catalog():
    overview = REFERENCE.partition("## Overview")[2].partition("\n## ")[0]
    assert [line for line in overview.splitlines() if line.startswith("| `")] == [
        f"| `{info.key}` | {info.name} ({info.acronym}) | {info.range} | {info.reading} |"
        for info in CATALOG.values()
    ]


@pytest.mark.parametrize("key", [key for key in CATALOG if key not in DEFINED_ELSEWHERE])
def test_the_reference_gives_each_formula_under_its_group(key):
    group = REFERENCE.partition(f"\n## {CATALOG[key].group}\n")[2].partition("\n## ")[0]
    assert f"### {CATALOG[key].acronym}\n\n$$" in group


@pytest.mark.parametrize("key", CATALOG)
def test_each_key_is_a_public_function(key):
    assert key in functional.__all__
    assert callable(getattr(functional, key))
