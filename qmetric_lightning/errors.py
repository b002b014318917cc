"""The reasons for which a value cannot be had. A monitor turns each into a skipped metric."""


class NotMeasurableError(ValueError):
    """The value does not exist for this circuit or model; the message says why."""


class UnsupportedCircuitError(NotMeasurableError):
    """The simulator cannot run the circuit exactly."""


class MemoryBudgetError(NotMeasurableError):
    """The work would need more memory than the budget allows."""


NO_INPUTS = "The layer has no inputs."
NO_PARAMETERS = "The circuit has no free parameters. Pass it unbound, with the numbers as `values`."
