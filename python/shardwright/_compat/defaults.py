"""The two public classes that look for tables. By default they find TorchRec's as well as ours."""

from shardwright._compat.sharders import get_default_sharders
from shardwright._model import parallel, planner


class DistributedModelParallel(parallel.DistributedModelParallel):
    __doc__ = parallel.DistributedModelParallel.__doc__
    _default_sharders = staticmethod(get_default_sharders)


class EmbeddingShardingPlanner(planner.EmbeddingShardingPlanner):
    __doc__ = planner.EmbeddingShardingPlanner.__doc__
    _default_sharders = staticmethod(get_default_sharders)
