"""`qmetric forecast RUN`: a saved run's score by shots and noise, and its cost on a device."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from qmetric_lightning.cli.main import COMMANDS, CommandParser, outputs_of, save_outputs


def run(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    parser = CommandParser(prog="qmetric forecast", description=COMMANDS["forecast"])
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a folder of `qmetric train`, or a checkpoint in it")
    add("--backend", metavar="NAME", help="a fake backend of qiskit-ibm-runtime, such as manila")
    add("--shots", type=int, nargs="+", default=[1000], metavar="N", help="(default: 1000)")
    add("--no-fine-tune", action="store_true", help="do not try a short training under the noise")
    add("--seed", type=int, default=0, help="of the shots (default: 0)")
    for form in ("csv", "latex", "html"):
        add(f"--{form}", type=Path, metavar="FILE", help=f"also write the forecast as {form}")
    options = parser.parse_args(argv)

    # After parsing, so that --help answers at once.
    import torch

    from qmetric_lightning.analysis.forecast import Forecast, forecast
    from qmetric_lightning.cli.saved_run import load_run
    from qmetric_lightning.report.outputs import check_outputs

    check_outputs(Forecast.title, outputs := outputs_of(options))
    backend = None if options.backend is None else _fake_backend(options.backend)
    model, data = load_run(options.run)
    val, train = (
        tuple(map(torch.cat, zip(*loader, strict=True)))
        for loader in (data.val_dataloader(), data.train_dataloader())
    )
    shots = options.shots if len(options.shots) > 1 else options.shots[0]
    settings = {"train": train, "fine_tune": not options.no_fine_tune, "seed": options.seed}
    result = forecast(model, val[0], val[1], backend, shots, **settings)
    result.show()
    save_outputs(result, outputs)


def _fake_backend(name: str) -> Any:
    try:
        from qiskit_ibm_runtime import fake_provider
    except ImportError:
        raise ValueError(
            "--backend needs the devices of `pip install qiskit-ibm-runtime`."
        ) from None

    def plain(text: str) -> str:
        return re.sub(r"^(fake|ibmq?)_?|v2$", "", text.lower())

    kinds = vars(fake_provider).items()
    known = {plain(key): kind for key, kind in kinds if getattr(kind, "backend_name", None)}
    if plain(name) not in known:
        close = ", ".join(get_close_matches(plain(name), known, 3, 0))
        raise ValueError(f"There is no fake backend {name!r}. The nearest names are {close}.")
    return known[plain(name)]()
