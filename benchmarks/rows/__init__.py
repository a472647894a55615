"""Every row. To add some, write a module whose `experiments()` yields them, and list it here."""

from importlib import import_module

from benchmarks.experiment import Experiment

MODULES = (
    "speed",
    "scaling",
    "memory",
    "reshard",
    "move_memory",
    "gradual",
    "checkpoints",
    "devices",
    "serving",
    "files",
    "planning",
    "cost_model",
    "rebalance",
)


def experiments() -> list[Experiment]:
    return [each for name in MODULES for each in import_module(f"{__name__}.{name}").experiments()]
