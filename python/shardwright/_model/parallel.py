"""`DistributedModelParallel`: a user's model with its tables sharded and the rest under DDP."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright._errors import ConfigError, PlanError, ShardwrightError, attempt
from shardwright._layout import ShardingPlan
from shardwright._model import trees
from shardwright._model.dense import dense_digest, refuse_thawed, replicate
from shardwright._model.join.context import Join
from shardwright._model.join.idle import IdleRank, forward_of_the_model
from shardwright._model.moves import Pace, ReshardHandle
from shardwright._model.options import Options
from shardwright._model.replanning import Replan, rank_to_drain, replan, replan_within
from shardwright._model.reports import ReshardReport, Stats
from shardwright._model.sharding import shard, tell_sharders
from shardwright._model.world import World
from shardwright._sharded.arrays import LocalTile, TableArray
from shardwright._sharded.collections import set_tables_trainable
from shardwright._sharded.fused_optimizer import TableStates
from shardwright._sharded.rows import read_rows, write_rows
from shardwright._sharded.sharders import Sharder

_BYTES_PER_STEP_AND_RANK = 4 << 20


class DistributedModelParallel(nn.Module):
    """Shards the collections in `module`, at any depth, and replicates the rest with DDP.

    Construction, forward and backward are collective: every rank makes them, in the same order.
    So are the methods that say so. With no process group, the model runs as one rank.

    Args:
        module: The model. Its collections are replaced by sharded ones.
        env: The process group to shard over. By default, PyTorch's default one.
        device: Where the dense part, the outputs, and tiles that name no device go.
        plan: A layout for some or all tables. The rest are planned.
        sharders: By default, `get_default_sharders()`. A module with none stays dense.
        init_data_parallel: If False, DDP waits for a call of `init_data_parallel()`.
        ssd_dir: A folder for this rank's `ssd` tiles. Ranks and jobs may share one.
        on_bad_id: For an id outside its table: raise, skip it, or read row 0.
        defer_update: Tables update in `fused_optimizer.step()`, so clipping and loss scaling work.
        ddp_kwargs: More arguments for `DistributedDataParallel`.
        timeout: How long to wait for another rank. By default, the process group's time-out.
        wire_dtype: With `torch.bfloat16`, pooled rows and their gradients are sent rounded.
    """

    _root: nn.Module
    _default_sharders: Callable[[], Sequence[Sharder]]
    """Set by the public subclass, in `_compat`."""

    def __init__(
        self,
        module: nn.Module,
        env: Any = None,
        device: torch.device | str | None = None,
        plan: Mapping[str, Any] | None = None,
        sharders: Iterable[Sharder] | None = None,
        init_data_parallel: bool = True,
        *,
        ssd_dir: str | os.PathLike[str] | None = None,
        on_bad_id: Literal["raise", "skip", "zero"] = "raise",
        defer_update: bool = False,
        ddp_kwargs: Mapping[str, Any] | None = None,
        timeout: float | timedelta | None = None,
        wire_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self._sharders: list[Sharder] = list(
            self._default_sharders() if sharders is None else sharders
        )
        self._world = World(env, timeout)
        self._options = Options(plan, self._sharders, device, on_bad_id, wire_dtype, ssd_dir)
        root, self._engine, self._sharded_modules = shard(module, self._world, self._options)
        if defer_update:
            self._engine.defer_updates(root.parameters())
        self._join: Join | None = None
        self._counts: list[object] = []
        """Those of its rebalancers, which catch up after `join()`."""
        self._unaveraged: dict[str, nn.Parameter] = {}
        self._ddp_kwargs = dict(ddp_kwargs or {})
        self._ddp: DistributedDataParallel | None
        self._ddp_may_block = False
        self._gradual_move: ReshardHandle | None = None
        # The user's model is not a child. Its children are ours, so no name gains a prefix.
        vars(self).update(_root=root, _ddp=None)
        for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[name] = getattr(root, name)
        if init_data_parallel:
            self.init_data_parallel()

    @property
    def module(self) -> nn.Module:
        """The user's model."""
        return self._root

    @property
    def plan(self) -> ShardingPlan:
        """The layouts in force."""
        return self._engine.plan()

    @property
    def sharders(self) -> list[Sharder]:
        return list(self._sharders)

    @property
    def fused_optimizer(self) -> torch.optim.Optimizer:
        """The tables' optimizer, with a param group for each table."""
        return self._engine.optimizer

    def init_data_parallel(self) -> None:
        """Collective. Gives every rank rank 0's dense part, and keeps them equal from then on."""
        if self._ddp is None and self._world.group is not None and self._world.size > 1:
            digests = self._engine.core.agree(
                "replicating the dense part", dense_digest(self._root)
            )
            if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
                raise PlanError(
                    f"the dense parameters or buffers of rank {odd[0]} differ from rank 0's in "
                    "number, shape, type, device or requires_grad. Build the same model on every "
                    "rank."
                )
            vars(self)["_ddp"] = replicate(self._root, self._world.group, self._ddp_kwargs)
            self._ddp_may_block, self._steps_before_ddp = self._ddp is not None, self._engine.steps
            self._unaveraged = {n: p for n, p in self.named_parameters() if not p.requires_grad}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        syncs = self._before_forward()
        output = (self._root if self._ddp is None else self._ddp)(*args, **kwargs)
        self._after_forward(output, syncs)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self) -> bool:
        recorder = self._engine.recorder
        if self._ddp is not None and (error := recorder.abandoned) is not None:
            raise type(error)(f"an earlier backward pass failed, and DDP cannot go on: {error}")
        if torch.is_grad_enabled():
            refuse_thawed(self._unaveraged)
        syncs = recorder.begin_forward()
        if (
            self._ddp_may_block
            and self._join is None
            and self._engine.steps > self._steps_before_ddp
        ):
            # After its first step, DDP starts one forward with a collective of its own. A rank in
            # another call would never join it, so find that out first.
            self._engine.core.agree(forward_of_the_model(torch.is_grad_enabled()), 0)
            self._ddp_may_block = not torch.is_grad_enabled()
        if self._gradual_move is not None:
            self._gradual_move._before_forward(self.training)
        if self._join is not None:
            self._join.before_forward()
        return syncs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, output: object, syncs: bool) -> None:
        if torch.is_grad_enabled():
            tensors = (tensor for _, tensor in trees.find(output, torch.Tensor))
            self._engine.recorder.watch(tensors, syncs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forwards made inside add up, until the backward of one made outside."""
        recorder = self._engine.recorder
        before, recorder.syncs = recorder.syncs, False
        try:
            with nullcontext() if self._ddp is None else self._ddp.no_sync():
                yield
        finally:
            recorder.syncs = before

    @contextmanager
    def join(self, *stateful: object) -> Iterator[None]:
        """Collective. A rank that reaches the end of the block serves its tiles until all have.

        Then it takes the dense parameters of one that finished last, and the state of `stateful`:
        the dense optimizer, and any scheduler or `GradScaler`.
        """
        if self._join is not None:
            raise ConfigError("join() is already open.")
        stateful = (*stateful, *self._counts)
        self._join = Join(self._root, self._engine, self._world, self._ddp, stateful)
        try:
            with self._join.running(
                lambda dense: IdleRank(self._engine, dense, self._gradual_move, self._begin_move)
            ):
                yield
        finally:
            self._join = None

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Clips tables and dense part by the 2-norm of all their gradients, and returns it."""
        if self._engine.optimizer._deferred is None:
            raise ConfigError(
                "clip_grad_norm_ needs DistributedModelParallel(..., defer_update=True). Without "
                "it, backward() has already updated the tables."
            )
        tables = [table.handle for table in self._engine.declarations.tables]
        return nn.utils.clip_grad_norm_([*self.parameters(), *tables], max_norm)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._engine.recorder.drop_held()
        if self._engine.optimizer._deferred is not None:
            self._engine.optimizer.zero_grad()

    def read_rows(self, table: str, ids: torch.Tensor | Sequence[int]) -> torch.Tensor:
        """Collective. An fp32 copy of the row of each id. Each rank gives its own ids, or none."""
        return read_rows(self._engine, table, ids)

    def write_rows(
        self, table: str, ids: torch.Tensor | Sequence[int], values: torch.Tensor
    ) -> None:
        """Collective. Sets the row of each id. Each rank gives its own ids, or none.

        Of several rows for one id, the last of the highest rank is kept. Optimizer state stays.
        """
        write_rows(self._engine, table, ids, values)

    def reshard(
        self,
        plan: Mapping[str, Any] | None = None,
        sharded_module_fqn: str | None = None,
        *,
        max_extra_bytes: int | None = None,
    ) -> ReshardReport:
        """Collective. Moves tables and their optimizer state to new layouts, bit for bit.

        A table that `plan` leaves out stays put. With `sharded_module_fqn`, the plan's keys are
        those of that module's tables. With no plan, one is made from the measured traffic, and
        nothing moves unless that pays.

        Without `max_extra_bytes` the move is atomic. With it, the move goes in slices, so that no
        rank needs more than that beyond the larger of what it holds before and after.
        """
        budget = Pace("max_extra_bytes", max_extra_bytes)
        pace = Pace("slices", 1) if max_extra_bytes is None else budget
        return self._begin_move(plan, sharded_module_fqn, pace).finish()

    def begin_reshard(
        self, plan: Mapping[str, Any] | None = None, *, bytes_per_step: int | None = None
    ) -> ReshardHandle:
        """Collective. Starts a move that takes one slice at the start of each training step.

        A slice copies at most `bytes_per_step` over all ranks: by default, 4 MiB for each rank.
        A quantized model takes one in every forward.
        """
        default = _BYTES_PER_STEP_AND_RANK * self._world.size
        pace = Pace("bytes_per_step", default if bytes_per_step is None else bytes_per_step)
        return self._begin_move(plan, None, pace)

    def drain(self, rank: int, *, max_extra_bytes: int | None = None) -> ReshardReport:
        """Collective. Moves every tile off a rank, replicas included. It still trains its batches.

        Plans that the model makes leave the rank empty, until a plan of yours gives it a tile.
        """
        plan = replan(self._engine, lambda: Replan({}, rank_to_drain(rank)))
        return self.reshard(plan, max_extra_bytes=max_extra_bytes)

    def _reshard(self, plan: Mapping[str, Any], *, slices: int) -> ReshardReport:
        return self._begin_move(plan, None, Pace("slices", slices)).finish()

    def _begin_move(self, plan: object, module_path: str | None, pace: Pace) -> ReshardHandle:
        if plan is None:
            plan, module_path = replan_within(self._engine, module_path), None
        tell = partial(tell_sharders, self._engine, self._sharded_modules, self._sharders)
        with self._engine.cue("begin_move", plan, module_path, pace):
            handle = ReshardHandle(self._engine, plan, module_path, pace, tell)
        if pace.argument == "bytes_per_step":
            self._gradual_move = handle
        return handle

    def local_tiles(self, table: str) -> list[LocalTile]:
        """This rank's tiles of a table: `rows`, `columns`, `device`, and `weight`, a view."""
        return self._engine.arrays[self._engine.declarations.find(table)][0].local_tiles()

    def stats(self, *, reset: bool = False) -> Stats:
        """This rank's time in each phase, bytes on the wire, and ids for each table and rank."""
        totals = json.loads(self._engine.core.stats(reset))
        keys = [table.key for table in self._engine.declarations.tables]
        for by_table in ("ids", "bad_ids"):
            totals[by_table] = dict(zip(keys, totals[by_table], strict=True))
        totals["seconds"] = dict(totals["seconds"])
        return Stats(**totals, vector_path=self._engine.vector_path)

    def full_state_dict(self, rank0_only: bool = False) -> dict[str, Any]:
        """Collective. Whole copies on the CPU, which the unsharded module loads.

        With `rank0_only`, the other ranks get an empty dict.
        """
        receives = not rank0_only or self._engine.rank == 0
        state: dict[str, Any] = self.state_dict()
        for key, value in state.items():
            if (array := TableArray.behind(value)) is not None:
                state[key] = array.gather(receives, rank0_only)
            elif isinstance(value, torch.Tensor):
                state[key] = value.to("cpu", copy=True)
        return state if receives else {}

    def full_optimizer_state_dict(self) -> TableStates:
        """Collective. `{weight's key: {name: whole tensor}}`, with `torch.optim`'s names."""

        def gather(array: TableArray) -> torch.Tensor | None:
            return array.gather(receives=True, rank0_only=False)

        return self._engine.optimizer._table_states(gather)

    def load_full_optimizer_state_dict(self, state_dict: Mapping[str, Mapping[str, Any]]) -> None:
        """Collective. Loads what `full_optimizer_state_dict` gave, under any plan."""
        optimizer = self._engine.optimizer
        problem = attempt(lambda: optimizer._check_table_states(state_dict))
        self._engine.core.agree("loading optimizer state", problem or 0)
        optimizer._load_table_states(state_dict)

    # The user's model answers these, with its own hooks and overrides.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The unsharded module's keys. A table's value is a `ShardedTable` of this rank's tiles."""
        return self._root.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Takes sharded or whole tensors for tables."""
        return self._root.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._root._load_from_state_dict(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self._root.train(mode)
        return self

    @property
    def training(self) -> bool:
        return self._root.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "_root" in vars(self):  # Module.__init__ sets it before there is one.
            self._root.training = mode

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        set_tables_trainable(self._root, requires_grad)
        self._root.requires_grad_(requires_grad)
        return self


def uncompiled(model: object) -> object:
    """What `torch.compile` wrapped. A sharded model has its root's attributes, compiled or not."""
    is_sharded = isinstance(model, DistributedModelParallel)
    return model if is_sharded else getattr(model, "_orig_mod", model)


def sharded_model(
    model: object, caller: str, error: type[ShardwrightError]
) -> DistributedModelParallel:
    """The argument of a function that needs a sharded model, from within `torch.compile` too."""
    model = uncompiled(model)
    if not isinstance(model, DistributedModelParallel):
        raise error(
            f"{caller} takes a DistributedModelParallel, not a {type(model).__name__}. With no "
            "process group, one runs as a single rank."
        )
    return model
