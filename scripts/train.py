"""The same as `qmetric train`: python scripts/train.py --model hybrid"""

import sys

from qmetric_lightning.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
