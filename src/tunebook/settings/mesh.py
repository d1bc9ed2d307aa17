"""How the ranks of a job are arranged."""

from dataclasses import dataclass

from tunebook.core.errors import InputError


@dataclass(frozen=True)
class Mesh:
    """Groups of `shard_size` neighbouring ranks each hold one copy of the model.

    Inside a group, `ep_size` neighbours divide each layer's experts between them and exchange tokens, not weights.
    """

    world_size: int
    shard_size: int
    ep_size: int = 1
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    prefetch: int = 0
    # Frozen weights are never sharded: a rank holds them whole, apart from the experts of other ranks.
    frozen_whole: bool = False
    # Sharded weights stay gathered from an evaluation's first pass to its last.
    gather_for_evaluation: bool = False
    # So many neighbours share each packed row, whatever holds the weights.
    cp_size: int = 1

    @property
    def replicas(self) -> int:
        return self.world_size // self.shard_size

    def __str__(self) -> str:
        experts = f"expert parallelism over {self.ep_size} ranks" if self.ep_size > 1 else "no expert parallelism"
        frozen = "whole" if self.frozen_whole else "sharded"
        flags = f"--shard-size {self.shard_size} --ep-size {self.ep_size} --frozen-weights {frozen}"
        rows = f", and context parallelism over {self.cp_size} ranks" * (self.cp_size > 1)
        return f"the mesh has {experts} ({flags}){rows}"

    def problem(self, experts: int) -> str | None:
        """Why this arrangement is impossible for a model with so many experts in a layer, if it is."""
        if self.world_size % self.shard_size:
            return f"--shard-size {self.shard_size} does not divide the {self.world_size} rank(s)"
        if self.world_size % self.cp_size:
            return f"--cp-size {self.cp_size} does not divide the {self.world_size} rank(s)"
        if self.shard_size % self.ep_size:
            return f"--ep-size {self.ep_size} does not divide the {self.shard_size} rank(s) that share a model"
        if self.ep_size > 1 and (not experts or experts % self.shard_size):
            return (
                f"with --ep-size, a layer's {experts} experts must divide evenly over the {self.shard_size} ranks "
                "that share a model; see --shard-size"
            )
        return None

    def require_possible(self, experts: int) -> None:
        if problem := self.problem(experts):
            raise InputError(problem)
