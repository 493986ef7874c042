"""Keeps an image's chain of disk layers short, without copying the large layers that other images share."""

from collections.abc import Sequence
from contextlib import ExitStack

from hostagent.snapshots.layers import new_layer
from hostagent.snapshots.manifest import Layer
from hostagent.storage import Storage

MAX_DEPTH = 16
# Well under the most, so that merging is rare.
MERGED_DEPTH = 10


def runs_to_merge(sizes: Sequence[int]) -> list[range]:
    """Divide a chain into runs that each become a layer, by joining the smallest neighbours."""
    runs = [range(at, at + 1) for at in range(len(sizes))]
    while len(runs) > MERGED_DEPTH:
        at = min(range(len(runs) - 1), key=lambda at: sum(sizes[runs[at].start : runs[at + 1].stop]))
        runs[at : at + 2] = [range(runs[at].start, runs[at + 1].stop)]
    return runs


def shared(layer: Layer) -> Layer:
    return layer.model_copy(update={"shared": True})


async def shortened(
    storage: Storage, chain: Sequence[Layer], sizes: Sequence[int], disk_mb: int, held: ExitStack
) -> tuple[Layer, ...]:
    """The same content in at most MAX_DEPTH layers. `held` gets the leases on the new ones."""
    if len(chain) <= MAX_DEPTH:
        return tuple(chain)
    layers, short = storage.layers, []
    for run in runs_to_merge(sizes):
        parts = chain[run.start : run.stop]
        short.append(parts[0] if len(parts) == 1 else shared(new_layer("disk")))
        if len(parts) > 1:
            held.enter_context(layers.pin([short[-1]]))
            with layers.pin(parts):
                await layers.fetch(parts)
                paths = [layers.path(layer) for layer in chain[: run.stop]]
                await storage.disks.squash(paths, run.start, layers.path(short[-1]), disk_mb)
    return tuple(short)
