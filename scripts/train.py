"""The same as `qmetric train`: python scripts/train.py --model hybrid"""

from qmetric_lightning.cli.main import main

if __name__ == "__main__":
    main(leading=["train"])
