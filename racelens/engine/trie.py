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
    """Nodes laid out as a batch without padding: each row holds neighbours and the union of their keys.

    A key is listed for the first query that needs it, its owner. A query sees an owner's keys up to its reach.
    """

    members: Int[np.ndarray, "pack query"]  # the last one is repeated to fill the batch
    key_slots: Int[np.ndarray, "pack key"]
    key_positions: Int[np.ndarray, "pack key"]
    key_owners: Int[np.ndarray, "pack key"]  # the spare keys have one past the last query
    reach: Int[np.ndarray, "pack query owner"]  # the first position that is not seen


def split_evenly(nodes: Int[np.ndarray, " node"], limit: int) -> list[Int[np.ndarray, " part"]]:
    """As few parts as keep to the limit, of about one size, and in whole tiles but for the last."""
    if not len(nodes):
        return []
    size = min(_round_up(ceil(len(nodes) / ceil(len(nodes) / limit)), 4 * _TILE), limit)
    return [nodes[start : start + size] for start in range(0, len(nodes), size)]


def pack(
    paths: Int[np.ndarray, "row position"],
    rows: Int[np.ndarray, " node"],
    positions: Int[np.ndarray, " node"],
) -> Packs:
    """Group nodes, each of which attends to the start of a row of slots, so that a group copies a key once."""
    n_nodes, lengths = len(rows), positions + 1
    common = _common_with_previous(paths, rows, lengths)
    own = max((lengths - common)[1:].sum() / max(n_nodes - 1, 1), 1.0)
    shared = max(lengths.mean() - own, 0.0)
    # A pack of q costs (shared + q * own) * (_COPY_COST / q + 1) per node, which is least here.
    n_packs, size = _shape(n_nodes, max((_COPY_COST * shared / own) ** 0.5, 1))
    places = np.arange(n_packs * size).reshape(n_packs, size)
    members = np.minimum(places, n_nodes - 1)
    common = np.where(places < n_nodes, common[members], lengths[members])  # a filler brings no keys
    common[:, 0] = 0
    keys = _list_keys(paths, rows[members], common, lengths[members])
    return Packs(members, *keys, _reach(common, lengths[members]))


def _list_keys(
    paths: Int[np.ndarray, "row position"],
    rows: Int[np.ndarray, "pack query"],
    starts: Int[np.ndarray, "pack query"],
    stops: Int[np.ndarray, "pack query"],
) -> tuple[Int[np.ndarray, "pack key"], Int[np.ndarray, "pack key"], Int[np.ndarray, "pack key"]]:
    """Slots, positions and owners, when each query in turn brings the keys of its row from `starts` to `stops`."""
    ends = (stops - starts).cumsum(axis=1)
    n_keys = ends[:, -1].max()
    # One more owner fills each pack. Its keys are masked but must be real values, so they are a row's first.
    counts = np.diff(ends, prepend=0, append=n_keys)
    owner_rows = np.column_stack([rows, rows[:, 0]])
    position_less_column = np.column_stack([stops - ends, np.full(len(rows), -n_keys)])
    owners = np.repeat(np.arange(counts.size), counts.ravel()).reshape(len(rows), n_keys)
    positions = np.maximum(np.arange(n_keys) + position_less_column.take(owners), 0)
    return paths[owner_rows.take(owners), positions], positions, owners % counts.shape[1]


def _reach(
    common: Int[np.ndarray, "pack query"], lengths: Int[np.ndarray, "pack query"]
) -> Int[np.ndarray, "pack query owner"]:
    """An owner sees all its keys. Each later query keeps those that it has in common with the one before it."""
    query, owner = np.arange(common.shape[1])[:, None], np.arange(common.shape[1] + 1)
    bounds = np.where(query > owner, common[:, :, None], lengths.max())
    return np.minimum.accumulate(bounds, axis=1) * (query >= owner)


def _common_with_previous(
    paths: Int[np.ndarray, "row position"], rows: Int[np.ndarray, " node"], lengths: Int[np.ndarray, " node"]
) -> Int[np.ndarray, " node"]:
    """How many keys each node shares with the one before it."""
    common = np.concatenate([[0], np.minimum(lengths[1:], lengths[:-1])])
    turns = np.flatnonzero(rows[1:] != rows[:-1]) + 1
    differs = paths[rows[turns]] != paths[rows[turns - 1]]
    differs[:, -1] = True  # two nodes share at most all but the last
    common[turns] = np.minimum(common[turns], differs.argmax(axis=1))
    return common


def _shape(n_nodes: int, best_size: float) -> tuple[int, int]:
    """The number of packs and their size: with the least padding for few nodes, and in whole tiles for many."""
    n_packs = ceil(n_nodes / round(best_size))
    size = ceil(n_nodes / n_packs)
    if n_nodes <= _FEW_NODES:
        return n_packs, size
    short = 2 ** round(log2(min(n_packs, size)))  # padding is then less than the shorter side, or one tile
    long = _round_up(n_nodes, max(short, _TILE)) // short
    return (short, long) if n_packs < size else (long, short)


def _round_up(count: int, step: int) -> int:
    return ceil(count / step) * step


def _number(new: Bool[np.ndarray, "row column"]) -> Int[np.ndarray, "row column"]:
    """Number a table's new cells in reading order; any other cell takes the number above it."""
    counts = np.cumsum(new, dtype=np.int32).reshape(new.shape)
    return np.maximum.accumulate(counts * new, axis=0) - 1
