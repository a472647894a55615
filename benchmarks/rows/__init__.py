"""Every row. To add some, write a module whose `experiments()` yields them, and list it here."""

from benchmarks.experiment import Experiment
from benchmarks.rows import devices, gradual, memory, move_memory, reshard, scaling, speed


def experiments() -> list[Experiment]:
    modules = (speed, scaling, memory, reshard, move_memory, gradual, devices)
    return [each for module in modules for each in module.experiments()]
