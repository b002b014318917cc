"""The recorder, which takes a run's steps and epochs and writes its record. It knows no Lightning.

A batch's path: a `loop` tells the `recorder`, which calls the watchers (of gradients, wiring,
curves and layers). What they find goes into the record through the `ledger`, and from there to the
loop's loggers and to the `outputs`.
"""
