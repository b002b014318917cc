import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qmetric_lightning.datamodules import MNISTDataModule
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from tests.datamodules.idx_files import write_mnist


def prepared(**options):
    data = MNISTDataModule(**{"seed": 0, **options})
    data.setup()
    return data


def all_rows(loader):
    return [torch.cat(column) for column in zip(*loader, strict=True)]


@pytest.mark.slow
def test_default_is_the_papers_500_images():
    data = prepared()
    assert (len(data.train_images.images), len(data.val_images.images)) == (400, 100)
    images = np.concatenate([data.train_images.images, data.val_images.images])
    assert images.sum() == 12_507_624
    shares = PCA(3, svd_solver="full").fit(images / 255).explained_variance_ratio_
    assert shares == pytest.approx([0.3319, 0.1013, 0.0869], abs=5e-5)
    assert [len(classes) for _, classes in data.train_dataloader()] == [32] * 12 + [16]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("input_range", "counts"), [(None, 40), ((0, 0.5), 40), ((-1, 2), 40), ((0, 0.5), 500)]
)
def test_inputs_equal_scikit_learn_fitted_on_the_training_split_only(input_range, counts):
    data = prepared(input_range=input_range, counts=counts)
    scaling = [MinMaxScaler(input_range)] if input_range else []
    reference = make_pipeline(PCA(3, svd_solver="full"), *scaling)
    reference.fit(data.train_images.images / 255)
    inputs, _ = all_rows(data.val_dataloader())
    np.testing.assert_allclose(inputs, reference.transform(data.val_images.images / 255), atol=1e-6)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 9), min_size=2, max_size=5, unique=True), st.integers(0, 2**32 - 1))
@pytest.mark.slow
def test_splits_are_disjoint_and_hold_every_class(digits, seed):
    data = prepared(digits=digits, counts=10, seed=seed, batch_size=7)
    train, val = (
        {image.tobytes() for image in s.images} for s in (data.train_images, data.val_images)
    )
    assert len(train | val) == 10 * len(digits)
    assert all_rows(data.train_dataloader())[1].bincount().tolist() == [8] * len(digits)
    assert all_rows(data.val_dataloader())[1].bincount().tolist() == [2] * len(digits)


def test_the_seed_decides_the_split_and_follows_seed_everything(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    implicit, same, other = (prepared(counts=20, seed=seed) for seed in (None, 5, 6))
    assert implicit.hparams.seed == 5
    assert np.array_equal(implicit.val_images.images, same.val_images.images)
    assert not np.array_equal(implicit.val_images.images, other.val_images.images)


def test_files_give_the_samples_inputs_and_a_test_set(tmp_path):
    written = write_mnist(tmp_path)
    options = {"digits": [7, 2], "counts": [20, 15]}
    from_files, bundled = prepared(data_dir=tmp_path, **options), prepared(**options)
    assert torch.equal(*(all_rows(data.val_dataloader())[0] for data in (from_files, bundled)))
    inputs, classes = all_rows(from_files.test_dataloader())
    sevens = written["t10k-images-idx3-ubyte"][written["t10k-labels-idx1-ubyte"] == 7]
    torch.testing.assert_close(inputs[classes == 0], bundled.projection(sevens))
    with pytest.raises(ValueError, match=r"no test set.*data_dir"):
        bundled.test_dataloader()


def test_a_restored_projection_is_used_and_not_fitted_again():
    state = prepared(counts=20).state_dict()
    expected = all_rows(prepared(counts=20).val_dataloader())[0] + 1
    state["projection"]["offset"] += 1
    restored = MNISTDataModule(counts=20, seed=0)
    restored.load_state_dict(state)
    restored.setup()
    torch.testing.assert_close(all_rows(restored.val_dataloader())[0], expected)


@pytest.mark.parametrize("change", [{"seed": 1}, {"input_range": None}, {"digits": [1, 0]}])
def test_a_projection_fitted_on_other_data_is_refused(change):
    state = prepared(counts=20).state_dict()
    with pytest.raises(ValueError, match=f"fitted with {next(iter(change))}="):
        MNISTDataModule(**{"counts": 20, "seed": 0, **change}).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"digits": [1]}, "digits"),
        ({"digits": [1, 1]}, "digits"),
        ({"digits": [1, 10]}, "digits"),
        ({"counts": [5]}, "counts"),
        ({"counts": 2}, "Raise counts"),
        ({"counts": 501}, "has 500.*data_dir"),
        ({"n_components": 0}, "n_components"),
        ({"n_components": 400}, "n_components must be from 1 to 399"),
        ({"input_range": (1, 1)}, "input_range"),
        ({"input_range": (0, float("nan"))}, "input_range"),
        ({"val_fraction": 1}, "val_fraction"),
        ({"batch_size": 0}, "batch_size"),
        ({"download": True}, "data_dir"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        prepared(**options)
