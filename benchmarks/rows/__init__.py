"""Every row. To add some, write a module whose `experiments()` yields them, and list it here."""

from benchmarks.experiment import Experiment
from benchmarks.rows import gradual, memory, move_memory, reshard, scaling, speed


def experiments() -> list[Experiment]:
    modules = (speed, scaling, memory, reshard, move_memory, gradual)
    return [each for module in modules for each in module.experiments()]
