"""How each kind of finding is shown: its title, the figure that proves it, and its metrics."""

from typing import NamedTuple


class Guide(NamedTuple):
    title: str
    figure: str | None = None
    """A name in `draw_figures`, without the layer."""
    metrics: tuple[str, ...] = ()
    """Those that the finding makes worth a look."""


_GRADIENTS, _RESPONSE = ("qgn", "bpi"), ("qlad_across", "qos")
GUIDES = {
    "overfitting": Guide("The model fits only its training rows", "loss"),
    "one_class_only": Guide("All training rows are of one class"),
    "class_not_trained": Guide("A class is missing from the training rows", "references"),
    "sets_differ": Guide("The training rows say little about the validation rows", "references"),
    "augmentation_harms": Guide("The augmentation spoils the rows", "trials"),
    "rows_sorted": Guide("The training rows are sorted by their targets", "trials"),
    "validation_differs": Guide("Validation runs the model otherwise than training", "loss"),
    "targets_slip": Guide("Some targets belong to other rows", "references"),
    "catch_all_class": Guide("One class holds rows of all the others", "references"),
    "targets_too_coarse": Guide("The targets were cut to whole numbers", "references"),
    "inputs_constant": Guide("Some inputs never change", "references"),
    "inputs_too_coarse": Guide("The inputs are too coarse to tell the targets apart", "references"),
    "targets_too_small": Guide("The targets are too small to fit", "trials"),
    "no_signal": Guide("The inputs do not predict the targets", "references"),
    "gradient_blocked": Guide("No gradient passes back through the circuit", "movement"),
    "front_cut_off": Guide("The layers before the circuit get no gradient", "movement"),
    "front_loses_signal": Guide("The signal is lost before the circuit", "signal"),
    "unregistered_weights": Guide("Some layers are not part of the model", "trials"),
    "front_starts_too_large": Guide("The layers before the circuit start too large", "angles"),
    "rows_mixed": Guide("The rows of a batch are mixed with each other", "signal"),
    "front_fades": Guide("The layers before the circuit give all rows alike", "angles"),
    "dropout_too_strong": Guide("The dropout is too strong", "trials"),
    "encoding_wraps": Guide("The encoding's angles wrap round the circle", "angles"),
    "encoding_too_narrow": Guide("The encoding's angles hardly vary", "angles", ("qlad_across",)),
    "model_is_even": Guide("The circuit cannot tell x from −x", "trials"),
    "encoding_loses_signal": Guide("The encoding loses the signal", "signal"),
    "kernel_concentration": Guide("The kernel's values are all alike", "references"),
    "dead_parameters": Guide("Some weights change no output", "gradient_by_parameter"),
    "no_entanglement": Guide("The readout sees no entanglement", "visible", ("vee",)),
    "weights_reset": Guide("The weights are reset during training", "loss"),
    "frozen_weights": Guide("Weights that need to learn are frozen", "trials"),
    "bad_start": Guide("The starting weights are a bad place to start", "trials"),
    "ansatz_too_weak": Guide("The trainable gates are too weak", "trials"),
    "barren_plateau": Guide("The circuit's gradients vanish", "response", _GRADIENTS),
    "unexplained": Guide("No cause was found", "signal"),
    "output_mismatch": Guide("The layer's outputs are not its circuit's", "mismatch"),
    "collapsed_features": Guide("The outputs are almost constant", "response", _RESPONSE),
    "outputs_ignore_inputs": Guide("The outputs ignore the inputs", "response", _RESPONSE),
    "readout_too_narrow": Guide("The readout misses the signal", "trials"),
    "circuit_unused": Guide("The model does as well without its circuit", "references"),
    "graph_cut": Guide("No gradient comes back from the loss", "movement", _GRADIENTS),
    "head_cannot_fit": Guide("The last layers cannot fit the targets", "trials"),
    "outputs_misread": Guide("The logged accuracy misreads the outputs", "references"),
    "class_never_predicted": Guide("A class is never predicted"),
    "not_finite": Guide("Training met NaN or infinity", "loss"),
    "loss_misleads": Guide("The loss rewards the wrong predictions", "trials"),
    "energy_not_minimised": Guide("The loss does not seek the lowest energy", "loss"),
    "distribution_missed": Guide("The loss is met far from the target distribution", "loss"),
    "loss_met_in_vain": Guide("The loss is met, and the goal is not", "loss"),
    "inputs_not_rebuilt": Guide("The decoder cannot rebuild the inputs", "loss"),
    "ruined_at_the_end": Guide("The last weights are ruined", "loss"),
    "penalty_dominates": Guide("The penalty outweighs the fit", "trials"),
    "steps_do_nothing": Guide("The steps do not lower the loss", "movement"),
    "not_trained": Guide("The quantum weights are in no optimizer", "movement"),
    "optimizer_falls_short": Guide("The optimizer falls short", "trials"),
    "shot_noise": Guide("There are too few shots", "sampling", _GRADIENTS),
    "noise_sensitive": Guide("The circuit is sensitive to noise", "noise", ("qcf",)),
    "noise_hides_signal": Guide("Noise hides the signal", "trials"),
}


def guide_to(code: str) -> Guide:
    """A stored report may hold a code that no rule has now."""
    return GUIDES.get(code) or Guide(code.replace("_", " ").capitalize())
