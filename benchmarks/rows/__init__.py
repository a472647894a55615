"""Every row. To add some, write a module whose `experiments()` yields them, and list it here."""

from benchmarks.experiment import Experiment
from benchmarks.rows import memory, reshard, scaling, speed


def experiments() -> list[Experiment]:
    return [each for module in (speed, scaling, memory, reshard) for each in module.experiments()]
