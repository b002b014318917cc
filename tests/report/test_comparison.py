import html
import re
from math import inf

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import bootstrap

from qmetric_lightning import compare
from qmetric_lightning.report.record import Finding
from qmetric_lightning.report.report import Report
from tests.report.comparison_runs import report_of, seeds_of


def notes(*sides):
    return " ".join(compare(*sides).notes)


def test_single_runs_give_plain_ratios_and_no_verdict():
    comparison = compare(report_of(tsi=0.5, tei=3 / 14), report_of("Classical", tsi=2, tei=1 / 51))
    assert comparison.metrics == pytest.approx({"rqlsi": 0.25, "rqtei": 153 / 14})
    assert comparison.intervals == {}
    assert "it takes 5 seeds each" in comparison.notes[0]


@pytest.mark.slow
def test_ratio_of_medians_and_its_interval_match_scipy():
    hybrid, classical = np.random.default_rng(0).lognormal(size=(2, 100))
    # A long sample, because a short one has few possible medians and its ends jump between them.
    comparison = compare(seeds_of("Hybrid", tsi=hybrid), seeds_of("Classical", tsi=classical))

    def ratio(above, below, axis=-1):
        return np.median(above, axis) / np.median(below, axis)

    expected = bootstrap(
        (hybrid, classical), ratio, method="percentile", paired=True, random_state=1
    )
    assert comparison.metrics["rqlsi"] == pytest.approx(ratio(hybrid, classical))
    assert comparison.intervals["rqlsi"] == pytest.approx(
        tuple(expected.confidence_interval), rel=0.02
    )


@pytest.mark.parametrize(
    ("hybrid", "classical", "value", "interval"),
    [
        ([inf] * 5, [1] * 5, inf, (inf, inf)),
        ([1] * 5, [inf] * 5, 0, (0, 0)),
        ([2, 2, 2, inf, inf], [1] * 5, 2, (2, inf)),
        ([2, 2, 2, inf, inf], [inf, inf, 1, 1, 1], 2, (0, inf)),
    ],
)
def test_runs_that_never_reached_the_threshold_count(hybrid, classical, value, interval):
    comparison = compare(seeds_of("Hybrid", tei=hybrid), seeds_of("Classical", tei=classical))
    assert (comparison.metrics["rqtei"], comparison.intervals["rqtei"]) == (value, interval)
    misses = [hybrid.count(inf), classical.count(inf)]
    assert ["Missed the threshold", *misses] in comparison.table().rows
    assert f"{max(misses)} of 5 runs never reached val_acc ≥ 0.9" in " ".join(comparison.notes)


def test_an_undefined_ratio_is_skipped_with_its_reason():
    comparison = compare(report_of(tsi=None, tei=inf), report_of("Classical", tei=inf))
    assert comparison.metrics == {}
    assert comparison.skipped == {
        "rqlsi": "Hybrid has no TSI. Too few epochs.",
        "rqtei": "Both models' TEI is infinite.",
    }


values = st.lists(st.floats(1e-3, 1e3) | st.just(inf), min_size=2, max_size=8)


@given(values, values)
@pytest.mark.slow
def test_an_interval_holds_its_value_whatever_the_order_of_the_runs(hybrid, classical):
    sides = seeds_of("Hybrid", tei=hybrid), seeds_of("Classical", tei=classical)
    comparison = compare(*sides)
    assert comparison.intervals == compare(*(side[::-1] for side in sides)).intervals
    if "rqtei" not in comparison.skipped:
        low, high = comparison.intervals["rqtei"]
        assert low <= comparison.metrics["rqtei"] <= high


def test_says_which_differences_are_within_noise():
    spread = np.array([1, 2, 3, 4, 5.0])
    text = notes(
        seeds_of("Hybrid", tsi=spread[::-1] + 0.5, tei=spread + 9, accuracy=spread / 10),
        seeds_of("Classical", tsi=spread, tei=spread, accuracy=spread / 100 + 0.9),
    )
    assert "within noise for TSI" in text
    assert "worse beyond noise in val_acc (on 5 of 5 seeds), validation loss" in text
    assert "do not match" not in text


def test_a_model_that_wins_on_every_seed_is_better():
    hybrid = seeds_of("Hybrid", accuracy=[0.98, 0.99, 0.90, 0.98, 1.0])
    classical = seeds_of("Classical", accuracy=[0.93, 0.98, 0.55, 0.92, 0.99])
    text = notes(hybrid, classical[::-1])
    assert "paired on the 5 seeds that they share: better beyond noise in val_acc (on 5 of" in text
    assert "one time in 16" in text
    for report in hybrid + classical:
        report.run.score_mode = "min"
    assert "worse beyond noise in val_acc" in notes(hybrid, classical)
    for report in classical:
        report.run.seed += 5
    assert "Classical: the difference is within noise for val_acc" in notes(hybrid, classical)


def test_columns_take_labels_and_a_quantum_model_is_never_called_classical():
    def headings(*sides, **options):
        return compare(*sides, **options).table().columns[1:]

    assert headings(report_of("Deep"), report_of("Wide")) == ["Deep", "Wide"]
    assert headings(report_of(), report_of()) == ["Hybrid", "Hybrid (baseline)"]
    reps = [report_of(hyperparameters={"reps": count}) for count in (1, 2)]
    assert headings(*reps) == ["Hybrid (model.reps=1)", "Hybrid (model.reps=2)"]
    assert headings(*reps, labels=("ZZ", "RY")) == ["ZZ", "RY"]
    for wrong in ("ab", ["a"], ["a", "a"], [1, 2]):
        with pytest.raises(ValueError, match="labels needs a different name for each column"):
            compare(*reps, labels=wrong)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"data_hyperparameters": {"batch_size": 8}}, "data.batch_size is 8 for Hybrid, but 32"),
        ({"epochs": 9}, "the number of epochs is 9 for Hybrid, but 2 for Classical"),
        ({"score_threshold": 0.8}, "the threshold is val_acc ≥ 0.8 for Hybrid"),
        ({"seed": 1}, "different seeds"),
        ({"status": "interrupted"}, "Hybrid: the run did not finish"),
    ],
)
def test_says_when_conditions_do_not_match(change, expected):
    classical = report_of("Classical", data_hyperparameters={"batch_size": 32})
    assert expected in notes(report_of(**change), classical)


def test_notes_repeats_missing_values_and_warnings():
    hybrid = [report_of(), report_of(tsi=None)]
    hybrid[0].findings = [Finding(code="encoding_wraps", severity="warning", message="")]
    text = notes(hybrid, report_of("Classical"))
    assert "seed 0 more than once" in text
    assert "1 of 2 runs gave no TSI" in text
    assert "1 of 2 runs got the warning encoding_wraps" in text


@pytest.mark.parametrize(
    ("hybrid", "classical", "message"),
    [
        (report_of("Classical"), report_of(), r"compare\(hybrid, classical\)"),
        ([], report_of("Classical"), "hybrid must be a Report"),
        (report_of(), "runs/version_0", "classical must be a Report.*load_report"),
        (Report(), report_of("Classical"), "inspected circuit"),
    ],
)
def test_wrong_arguments_are_named(hybrid, classical, message):
    with pytest.raises(ValueError, match=message):
        compare(hybrid, classical)


def test_the_epochs_behind_tei_have_their_own_row():
    hybrid = [
        report_of(seed=n, tei=e / 707, trainable_parameters=707) for n, e in enumerate([2, 4])
    ]
    classical = report_of("Classical", tei=inf, trainable_parameters=719)
    rows = compare(hybrid, classical).table().text_rows()
    assert ["Epochs to the threshold", "3.0 (2.0 to 4.0)", "∞"] in rows


def test_blind_bins_get_a_note():
    hybrid = report_of()
    hybrid.metrics["expressibility_kl"] = 1e-12
    assert "KL" not in notes(hybrid, report_of("Classical"))
    hybrid.layers["quantum"].qubits = 11
    assert "Hybrid is too wide for KL" in notes(hybrid, report_of("Classical"))


@pytest.mark.slow
def test_a_comparison_prints_displays_and_saves_itself(tmp_path):
    comparison = compare(report_of(tsi=0.625), report_of("Classical"))
    assert ["RQLSI", "0.625", "—"] in map(str.split, str(comparison).splitlines())
    expected = {"csv": "RQLSI,0.625,", "tex": "RQLSI & 0.625 &", "html": ">0.625</td>"}
    for suffix, row in expected.items():
        comparison.save(tmp_path / "new" / f"table.{suffix}")
        assert row in (tmp_path / "new" / f"table.{suffix}").read_text("utf-8")
    assert expected["html"] in html.unescape(comparison._repr_html_())
    with pytest.raises(ValueError, match=r"\.csv, \.tex or \.html"):
        comparison.save(tmp_path / "table.xlsx")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "tex", "html"])
def test_fewer_than_five_runs_have_a_range_and_no_95_percent_interval(suffix, tmp_path):
    few = compare(seeds_of("Hybrid", tsi=[2, 3, 4, 8]), seeds_of("Classical", tsi=[1, 2, 2, 4]))
    assert few.intervals["rqlsi"] == (2 / 4, 8 / 1)
    few.save(file := tmp_path / f"few.{suffix}")
    body = file.read_text("utf-8").rpartition("</style>")[2].partition("glossary")[0]
    for text in (str(few), body):
        assert "range" in text
        assert "95%" not in text.replace("\\", "")
    assert "the range" in few.paper_tables()[1].notes[0]


def test_five_runs_have_an_interval():
    text = str(compare(*(seeds_of(model, tsi=[1, 2, 3, 4, 5]) for model in ("H", "Classical"))))
    assert "95% intervals" in text
    assert "range" not in text


def test_a_single_runs_sampling_error_limits_its_digits():
    hybrid = report_of()
    hybrid.metrics["qcf"], hybrid.standard_errors["qcf"] = 0.0001425, 0.015
    rows = compare(hybrid, report_of("Classical")).table().text_rows()
    assert ["QCF", "0.000 [-0.029, 0.030]", "—"] in rows


@pytest.mark.parametrize(
    ("bounds", "text"),
    [([(97, inf)], "≥ 97"), ([(97, inf), (99, inf), None], "≥ 97"), ([(0, 9), None], "48 to 53")],
)
def test_a_bounded_value_is_never_a_plain_number(bounds, text, tmp_path):
    hybrid = [report_of(seed=seed) for seed in range(len(bounds))]
    for report, bound in zip(hybrid, bounds, strict=True):
        report.metrics["edqfs"], report.bounds = 97, {"edqfs": bound} if bound else {}
    comparison = compare(hybrid, report_of("Classical"))
    assert ["EDQFS", text, "—"] in comparison.table().text_rows()
    assert "Hybrid: the measured rows give only a bound on EDQFS." in comparison.notes
    comparison.save(tmp_path / "table.csv")
    assert re.search(r"^EDQFS,,.+,bound,$", (tmp_path / "table.csv").read_text("utf-8"), re.M)


LOW, HIGH = [0.90, 0.91, 0.92, 0.93, 0.94, 0.95], [0.93, 0.94, 0.95, 0.96, 0.97, 0.98]


@pytest.mark.parametrize(
    ("hybrid", "classical", "expected"),
    [
        # Six wins of six: the two-sided sign test gives 2 / 2⁶.
        (
            LOW,
            HIGH,
            "Classical is ahead of Hybrid in val_acc by 0.03 (medians 0.955 against 0.925)",
        ),
        (HIGH, LOW, "beyond noise. Of 6 seeds, Hybrid wins 6 and loses 0."),
        (HIGH, LOW, "(p = 0.031)"),
        (HIGH[::-1], [0.92, *HIGH[:-1]], "Neither is clearly ahead in val_acc: Hybrid leads"),
        ([0.9], [0.8], "by 0.1 (0.9 against 0.8), but that may be chance. It takes 5 seeds"),
        ([1.0] * 5, [1.0] * 5, "Hybrid and Classical are level in val_acc"),
        ([*HIGH, np.nan], LOW, "Hybrid: 1 of 7 runs diverged or crashed"),
        ([np.nan], [0.9], "Classical is ahead of Hybrid"),
    ],
)
def test_it_leads_with_who_is_ahead_by_how_much_and_how_surely(hybrid, classical, expected):
    sides = seeds_of("Hybrid", accuracy=hybrid), seeds_of("Classical", accuracy=classical)
    assert expected in " ".join(compare(*sides).lead())


def test_the_lead_follows_the_scores_direction_and_never_mixes_two_scores():
    def lead(hybrid, classical):
        sides = report_of(accuracy=0.9, **hybrid), report_of("Classical", accuracy=0.8, **classical)
        return compare(*sides).lead()[0]

    falling = {"score_mode": "min"}
    assert lead(falling, falling).startswith("Classical is ahead of Hybrid in val_acc by 0.1")
    assert lead(falling, {}).startswith("Hybrid is ahead of Classical in validation loss by 0.1")


def test_the_lead_names_runs_that_did_not_learn():
    hybrid = report_of()
    hybrid.verdict.outcome = "not_learned"
    assert "Hybrid: the run did not learn." in compare(hybrid, report_of("Classical")).lead()
