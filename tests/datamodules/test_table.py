import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from qmetric_lightning.datamodules import TableDataModule, cells
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

ROWS = [f"{n * 0.25},{1200 - n * n},{'ab'[n % 2]}" for n in range(1, 11)]
BODY = "\n".join(ROWS) + "\n"
CLEAN = "x,y,label\n" + BODY


def table(text, name="table.csv", **options):
    with open(name, "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return TableDataModule(name, **options)


def tensors(data):
    data.setup()
    return data.train_dataloader().dataset.tensors + data.val_dataloader().dataset.tensors


FORMS = {
    "no header": BODY,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace(",", ";").replace(".", ",").replace(";11", ";1.1"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned by spaces": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "padding": CLEAN.replace(",", " , "),
    "a byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("a\n", "a\n\n,,\n"),
    "an empty column": CLEAN.replace("\n", ",\n"),
    "a title": "Measurements,,\n\n" + CLEAN,
    "NumPy's header": "# " + CLEAN,
    "pandas's index": pd.read_csv(io.StringIO(CLEAN)).to_csv(),
    "quotes": "".join('"' + row.replace(",", '","') + '"\n' for row in CLEAN.split()),
    "numbers as labels": CLEAN.replace(",a\n", ",-1\n", 2)
    .replace(",a", ",-1.0")
    .replace(",b", ",1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_gives_the_clean_values(form):
    clean = tensors(table(CLEAN))
    assert all(map(torch.equal, tensors(table(FORMS[form])), clean))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("0.5,", ","), {}, "line 3, column 'x' is empty: a missing value"),
        ("\n\n" + BODY.replace("1196", "NA"), {}, "line 4, column 2 holds 'NA': a missing value"),
        (BODY.replace("0.25,", "NA,", 1), {}, "line 1, column 1 holds 'NA': a missing value"),
        (CLEAN.replace("1196", "high"), {}, "line 3, column 'y' holds 'high', which is no"),
        (CLEAN.replace("1196", "1e999"), {}, "no finite number"),
        (CLEAN.replace("1196,a", "1196,"), {}, "line 3, column 'label' is empty"),
        (CLEAN.replace("1196,a", "1196,A"), {}, "line 5, column 'label' holds 'a'.*capitals"),
        (CLEAN.replace("1196,a", "1196,c"), {}, "line 3, .* the only row of that class"),
        (CLEAN.replace("1196", "1,196"), {}, "line 3 has more cells"),
        (CLEAN.replace("x,y", "y"), {}, "line 1 has 2 cells"),
        (CLEAN.replace("x,y", "x,x"), {}, "line 1, column 2 repeats"),
        (BODY.replace("1199", "l199"), {}, "line 1 may be a header or data: column 2"),
        ("0,1,2\n" + "1.5,2,0\n2.5,1,1\n" * 5, {}, "line 1 may be a header or data"),
        ("x;label\n" + "1.234;a\n2.345;b\n" * 5, {}, "line 2, column 'x' .* or thousands"),
        ("x;label\n" + "1.5;a\n2,5;b\n" * 5, {}, "line 2.* but line 3.* one decimal mark"),
        (CLEAN, {"target": "Label"}, "Did you mean 'label'"),
        (BODY, {"target": "label"}, "no header"),
        (CLEAN, {"task": "regression"}, "A regression needs numbers"),
        (CLEAN, {"n_components": 3}, "from 1 to 2"),
        (CLEAN, {"val_fraction": 0.01}, "too few"),
        (CLEAN.encode("utf-16"), {}, "UTF-8"),
        ("x,y,label\n", {}, "no rows"),
        ("", {}, "empty"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(text, options, message):
    with pytest.raises(ValueError, match=message):
        table(text, **options).setup()


def test_a_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(cells, "MOST_TABLE_BYTES", 100)
    with pytest.raises(ValueError, match="larger than the limit"):
        table(CLEAN).setup()


def test_a_column_that_counts_the_rows_is_pointed_out(caplog):
    text = pd.read_csv(io.StringIO(CLEAN)).to_csv(index_label="Id")
    table(text).setup()
    assert "'Id' only counts the rows" in caplog.text
    assert table(text, ignore=["Id"]).checksum() == table(CLEAN, "clean.csv").checksum()


def test_a_test_file_is_matched_by_name_and_may_hold_no_new_class():
    table("label,y,x\nb,1199,0.25\n", "test.csv")
    data = table(CLEAN, test_path="test.csv")
    ((inputs, classes),) = data.test_dataloader()
    assert torch.equal(inputs, data.inputs([[0.25, 1199]]))
    assert [data.labels[each] for each in classes] == ["b"]
    table("label,y,x\nc,1199,0.25\n", "test.csv")
    with pytest.raises(ValueError, match=r"test.csv: line 2, .* never saw"):
        table(CLEAN, test_path="test.csv").test_dataloader()


@pytest.mark.slow
@given(st.integers(1, 14), st.integers(0, 99), st.sampled_from([(",", "."), (";", ",")]))
def test_scaling_and_pca_are_scikit_learns_on_the_training_rows(width, seed, marks):
    generator = np.random.default_rng(seed)
    values = generator.normal(50, 1, (40, width + 1)) * 10.0 ** generator.integers(-3, 4, width + 1)
    text = pd.DataFrame(values).to_csv(sep=marks[0], decimal=marks[1], header=False, index=False)
    data = table(text, seed=seed)
    _, targets, _, _ = tensors(data)
    train = data._splits[0].features
    steps = [StandardScaler(), *[PCA(10, svd_solver="full")] * (width > 10), MinMaxScaler((-1, 1))]
    expected = make_pipeline(*steps).fit(train).transform(values[:, :-1])
    np.testing.assert_allclose(data.inputs(values[:, :-1]), expected, atol=1e-5)
    assert (len(train), data.labels) == (32, None)
    assert (targets.mean(), targets.std(correction=0)) == pytest.approx((0, 1), abs=1e-5)
