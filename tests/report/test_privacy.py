from pathlib import Path

import pytest

from qmetric_lightning.report.privacy import shareable

SECRET = "not-a-real-one"


@pytest.mark.parametrize(
    "values",
    [
        *({name: SECRET} for name in ("ibm_token", "IBMQ_TOKEN", "apiKey", "apikey", "password")),
        *({name: SECRET} for name in ("aws_secret_access_key", "auth", "ibmtoken", "token_1")),
        {"service": {"channel": "cloud", "token": SECRET}},
        {"credentials": {"user": SECRET}},
        {"accounts": [{"api_key": SECRET}]},
        {"argv": ["train.py", "--token", SECRET]},
        {"command": f"train.py --ibm-token {SECRET} --lr 1"},
        {"url": f"https://me:{SECRET}@example.org/data"},
        {"url": f"https://example.org/data?access_token={SECRET}&page=1"},
        {"header": f"Authorization: Bearer {SECRET}"},
        {"ibm": SECRET + "0a1b" * 16},
    ],
    ids=str,
)
def test_credentials_are_left_out(values):
    assert SECRET not in str(shareable(values))


def test_ordinary_settings_stay():
    values = {
        "max_tokens": 8,
        "cls_token": True,
        "tokenizer": "bert-base-uncased",
        "label_key": "digit",
        "author": "a lab",
        "filter": "lowpass",
        "commit": "0a1b" * 10,
        "run": "efficient_su2_4_qubits_3_reps_seed_0",
        "digits": [3, 8],
        "data": "/data/2024/table.csv",
    }
    assert shareable(values) == values


def test_the_home_folder_becomes_a_tilde():
    home = Path.home()
    values = {"data": str(home / "mnist"), "files": [str(home)], "other": f"{home}2/mnist"}
    expected = {"data": str(Path("~", "mnist")), "files": ["~"], "other": f"{home}2/mnist"}
    assert shareable(values) == expected
