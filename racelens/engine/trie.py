"""Planning: which tokens are the same computation, and which keys each group of them attends to."""

from dataclasses import dataclass
from math import ceil, log2

import numpy as np
from jaxtyping import Bool, Int

ABSENT = -1  # pads every table of labels, nodes and slots

# Attention copies a key once per pack and scores it once per token; this is about the ratio of the costs.
_COPY_COST = 16
# Matrix kernels work in tiles. oneDNN loses over a third of its speed on 451 or 473 rows, and none on 456.
_TILE = 8
_FEW_NODES = 256  # up to here any count runs well, and padding would cost more


def branch(
    parents: Int[np.ndarray, " row"], labels: Int[np.ndarray, "row column"]
) -> tuple[Int[np.ndarray, "row column"], Int[np.ndarray, " node"]]:
    """Merge rows for as long as their parents and labels agree.

    Returns each cell's node, and for each node the flat index of one cell that has it. Nodes are numbered
    depth first, so ancestors come before their descendants and relatives are near each other.
    """
    keyed = np.column_stack([parents, labels])
    as_bytes = np.ascontiguousarray(keyed + 1, dtype=">u4").view(f"V{4 * keyed.shape[1]}")
    order = np.argsort(as_bytes.ravel(), kind="stable")
    keyed = keyed[order]
    live = keyed[:, 1:] != ABSENT
    new = live.copy()
    new[1:] &= np.logical_or.accumulate(keyed[1:] != keyed[:-1], axis=1)[:, 1:]
    nodes = np.empty_like(labels)
    nodes[order] = np.where(live, _number(new), ABSENT)
    rows, columns = np.nonzero(new)
    return nodes, order[rows] * labels.shape[1] + columns


@dataclass(frozen=True)
class Packs:
    """Nodes laid out as a batch without padding: each row holds neighbours and the union of their keys."""

    members: Int[np.ndarray, "pack query"]  # the last one is repeated to fill the batch
    key_slots: Int[np.ndarray, "pack key"]
    key_positions: Int[np.ndarray, "pack key"]
    visible: Bool[np.ndarray, "pack query key"]


def split_evenly(nodes: Int[np.ndarray, " node"], limit: int) -> list[Int[np.ndarray, " part"]]:
    """As few parts as keep to the limit, of about one size, which packs will fill without padding."""
    if not len(nodes):
        return []
    size = min(_round_up(ceil(len(nodes) / ceil(len(nodes) / limit)), 4 * _TILE), limit)
    return [nodes[start : start + size] for start in range(0, len(nodes), size)]


def pack(paths: Int[np.ndarray, "node position"]) -> Packs:
    """Group nodes, given the slots that each attends to, so that shared keys are copied once per group."""
    live = paths != ABSENT
    differs = live.copy()
    differs[1:] &= paths[1:] != paths[:-1]
    own = max(differs[1:].sum() / max(len(paths) - 1, 1), 1.0)
    shared = max(live.sum() / len(paths) - own, 0.0)
    # A pack of q costs (shared + q * own) * (_COPY_COST / q + 1) per node, which is least here.
    n_packs, size = _shape(len(paths), max((_COPY_COST * shared / own) ** 0.5, 1))
    members = np.minimum(np.arange(n_packs * size), len(paths) - 1).reshape(n_packs, size)

    live, new = live[members], differs[members]
    new[:, 0] = live[:, 0]
    new.reshape(n_packs * size, -1)[len(paths) :] = False
    columns = _number(new)
    n_keys = columns.max() + 1
    packs, queries, positions = np.nonzero(new)
    keys = packs, columns[packs, queries, positions]
    key_slots = np.full((n_packs, n_keys), paths[0, 0])  # spare keys are masked, but must be real values
    key_slots[keys] = paths[members[packs, queries], positions]
    key_positions = np.zeros_like(key_slots)
    key_positions[keys] = positions
    visible = np.zeros((n_packs, size, n_keys + 1), dtype=bool)
    np.put_along_axis(visible, np.where(live, columns, n_keys), True, axis=2)
    return Packs(members, key_slots, key_positions, visible[..., :n_keys])


def _shape(n_nodes: int, best_size: float) -> tuple[int, int]:
    """The number of packs and their size: with the least padding for few nodes, and in whole tiles for many."""
    if n_nodes <= _FEW_NODES:
        n_packs = ceil(n_nodes / round(best_size))
        return n_packs, ceil(n_nodes / n_packs)
    size = 2 ** round(log2(best_size))
    return _round_up(n_nodes, max(size, _TILE)) // size, size


def _round_up(count: int, step: int) -> int:
    return ceil(count / step) * step


def _number(new: Bool[np.ndarray, "*table row column"]) -> Int[np.ndarray, "*table row column"]:
    """Number a table's new cells in reading order; any other cell takes the number above it."""
    counts = np.cumsum(new.reshape(*new.shape[:-2], -1), axis=-1, dtype=np.int32).reshape(new.shape)
    return np.maximum.accumulate(counts * new, axis=-2) - 1
