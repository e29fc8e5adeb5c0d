"""The block loop that does each distinct piece of work once.

At any layer the rows form a prefix tree, and only its nodes are computed. An edit tells rows apart from its
first layer on, so the tree branches further as the layers rise: rows join the batch where they diverge.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from racelens.engine.blocks import Blocks, Chunk, EnoughRun, KeyValueStore, put
from racelens.engine.requests import Request, Site
from racelens.engine.session import (
    Edited,
    FlatHook,
    Rows,
    Session,
    WriteGroup,
    group_writes,
    hooked,
    last_cells,
    on_device,
    overwrite,
    pad,
)
from racelens.engine.trie import ABSENT, branch, pack, split_evenly
from racelens.model import Model
from racelens.tokens import Tokens

# Tokens per block call: enough to keep the matrix units busy, and on a CPU few enough to stay in cache.
_CHUNK_TOKENS = {"cpu": 512}
_ACCELERATOR_CHUNK_TOKENS = 8192
# Up to about this many tokens, a pass spends more time reading the weights than multiplying by them.
_FREE_TOKENS = {"cpu": 32}
_ACCELERATOR_FREE_TOKENS = 256


@dataclass
class _Tree:
    """The prefix tree of a run of layers in which no new edit starts."""

    paths: Int[np.ndarray, "row position"]  # each token's slot in those layers' stores
    n_slots: int = 0
    vacant: Int[np.ndarray, " slot"] = field(default_factory=lambda: np.zeros(0, np.int32))

    def take(self, count: int) -> Int[np.ndarray, " slot"]:
        """Slots for new nodes, starting with those that wrong drafts left."""
        reused, self.vacant = self.vacant[:count], self.vacant[count:]
        first, self.n_slots = self.n_slots, self.n_slots + count - len(reused)
        return np.concatenate([reused, np.arange(first, self.n_slots)])


@dataclass
class _Level:
    """The nodes that one call of `extend` adds to one tree."""

    tree: _Tree
    slots: Int[np.ndarray, " node"]
    node_of: Int[np.ndarray, " cell"]
    cell_of: Int[np.ndarray, " node"]
    rows: Int[np.ndarray, " node"]
    positions: Int[np.ndarray, " node"]
    all_chunks: list[Chunk] = field(default_factory=list)

    def chunks(self, device: torch.device, nodes: Int[np.ndarray, " chosen"] | None = None) -> list[Chunk]:
        """Some or all of the nodes in even chunks, each of which attends only to itself and earlier ones."""
        if nodes is None:
            self.all_chunks = self.all_chunks or self.chunks(device, np.arange(len(self.rows)))
            return self.all_chunks
        limit, chunks = _CHUNK_TOKENS.get(device.type, _ACCELERATOR_CHUNK_TOKENS), []
        for part in split_evenly(nodes, limit):
            positions = self.positions[part]
            packs = pack(self.tree.paths, self.rows[part], positions)
            chunks.append(Chunk(part, positions, self.slots[part], packs, device))
        return chunks


class SharedSession(Session):
    def __init__(self, model: Model, requests: Sequence[Request]) -> None:
        super().__init__(model, requests)
        length = max(request.length for request in requests)
        self._device = model.device
        self._blocks = Blocks(model, length)
        self._outputs = [block.hook_out for block in model.bridge.blocks]
        # An edit of a block's output first matters to the next block.
        self._starts = {
            group: next(layer + (point is self._outputs[layer]) for layer, point in group.points.items())
            for group in group_writes(model, requests)
        }
        shape = (len(requests), length)
        self._trees = {
            start: _Tree(np.full(shape, ABSENT, np.int32)) for start in {0, *self._starts.values()}
        }
        self._stores: dict[int, KeyValueStore] = {}
        # Without a reply there is one pass, and a block's keys can go as soon as it has run.
        self._decodes = any(request.reply for request in requests)
        self.free_tokens = _FREE_TOKENS.get(self._device.type, _ACCELERATOR_FREE_TOKENS)
        self._spare_slots = sum(request.growth + 1 for request in requests) if self._decodes else 0

    def fork(self, rows: Rows) -> Rows:
        for tree in self._trees.values():
            tree.paths = np.concatenate([tree.paths, tree.paths[rows]])
        return super().fork(rows)

    def rewind(self, rows: Rows, counts: Rows) -> None:
        self.lengths[rows] -= counts
        for tree in self._trees.values():
            paths = tree.paths[rows]
            kept = np.where(np.arange(paths.shape[1]) < self.lengths[rows, None], paths, ABSENT)
            tree.paths[rows] = kept
            tree.vacant = np.concatenate([tree.vacant, np.setdiff1d(paths[paths != kept], kept)])

    def extend(
        self, rows: Rows, tokens: Sequence[Tokens], keep: Rows | int = 1, site: Site | None = None
    ) -> tuple[Float[Tensor, "state ..."], Int[np.ndarray, " kept"]]:
        labels = pad(tokens)
        kept = last_cells(labels, keep)
        positions = self.lengths[rows, None] + np.arange(labels.shape[1])
        edits = self._edits(rows, positions, labels != ABSENT)
        watched = {layer: self.model.hook_point(layer, site.hook) for layer in site.layers} if site else {}
        top = max(watched, default=len(self._outputs) - 1)
        seen = []

        level = self._grow(0, rows, labels, positions, edits)
        x = self._blocks.embed(pad(tokens).ravel()[level.cell_of], level.positions)
        for layer in range(top + 1):
            inner = {group: edited for group, edited in edits.items() if layer in group.points}
            outer = {
                group: inner.pop(group)
                for group in list(inner)
                if group.points[layer] is self._outputs[layer]
            }
            reads_output = watched.get(layer) is self._outputs[layer]
            # Of the top block, other positions need only the keys and values.
            wanted = np.unique(level.node_of[kept]) if layer == top else None
            x, inside = self._run_block(
                layer, x, level, inner, wanted, None if reads_output else watched.get(layer)
            )
            if inside is not None:
                seen.append(inside[on_device(level.node_of[kept], inside.device)].to(self._device))
            if layer + 1 in self._trees:
                below, level = level, self._grow(layer + 1, rows, labels, positions, edits)
                x = x[on_device(below.node_of[level.cell_of], x.device)]
            for group, edited in outer.items():
                overwrite(x, group.change, layer, edited.spread(len(x), level.node_of))
            if reads_output:
                seen.append(x[on_device(level.node_of[kept], x.device)].to(self._device))

        self.lengths[rows] += (labels != ABSENT).sum(axis=1)
        if site:
            return torch.stack(seen, dim=1), np.arange(len(kept))
        nodes, index = np.unique(level.node_of[kept], return_inverse=True)
        return x[on_device(nodes, x.device)], index

    def logits(self, states: Float[Tensor, "state d_model"]) -> Float[Tensor, "state vocab"]:
        return self._blocks.unembed(states)

    def _edits(
        self, rows: Rows, positions: Int[np.ndarray, "row column"], live: np.ndarray
    ) -> dict[WriteGroup, Edited]:
        """The writes that touch these cells."""
        requests, earliest = self.request_of[rows], positions.min()
        found = {
            group: group.find(requests, positions, live) for group in self._starts if group.reaches(earliest)
        }
        return {group: edited for group, edited in found.items() if len(edited.cells)}

    def _grow(
        self,
        start: int,
        rows: Rows,
        labels: Int[np.ndarray, "row column"],
        positions: Int[np.ndarray, "row column"],
        edits: dict[WriteGroup, Edited],
    ) -> _Level:
        """Add the new tokens to a tree, once the edits that start there have relabelled theirs in place."""
        flat = labels.ravel()
        unused = flat.max() + 1
        for group, (cells, own) in edits.items():
            if self._starts[group] == start:
                kinds, alike = np.unique(flat[cells] * (own.max() + 1) + own, return_inverse=True)
                flat[cells], unused = unused + alike, unused + len(kinds)
        tree, lengths = self._trees[start], self.lengths[rows]
        nodes, cell_of = branch(np.where(lengths > 0, tree.paths[rows, lengths - 1], ABSENT), labels)
        live, slots = np.nonzero(nodes != ABSENT), tree.take(len(cell_of))
        tree.paths[rows[live[0]], positions[live]] = slots[nodes[live]]
        return _Level(
            tree, slots, nodes.ravel(), cell_of, rows[cell_of // labels.shape[1]], positions.ravel()[cell_of]
        )

    def _run_block(
        self,
        layer: int,
        x: Float[Tensor, "node d_model"],
        level: _Level,
        edits: dict[WriteGroup, Edited],
        wanted: Int[np.ndarray, " chosen"] | None,
        watched: HookPoint | None,
    ) -> tuple[Float[Tensor, "node d_model"], Float[Tensor, "node ..."] | None]:
        """The block's output, at the wanted nodes at least, and the activations at a hook inside it."""
        store = self._stores.get(layer) or KeyValueStore(level.tree.n_slots + self._spare_slots)
        if self._decodes:
            self._stores[layer] = store
        writes = [
            (group.points[layer], group.change, own.spread(len(x), level.node_of))
            for group, own in edits.items()
        ]
        seen: list[Tensor] = []

        def run(chunk: Chunk, keys_only: bool = False) -> Tensor:
            def record(inside: Tensor) -> Tensor:
                seen.append(inside[: chunk.size])
                return inside

            hooks: list[tuple[HookPoint, FlatHook]] = [
                (point, partial(overwrite, change=change, layer=layer, rows=rows[chunk.cells]))
                for point, change, rows in writes
            ]
            store.chunk, store.keys_only = chunk, keys_only
            with hooked(hooks + ([(watched, record)] if watched else []), chunk.shape):
                packed = x.index_select(0, chunk.index.to(x.device)).unflatten(0, chunk.shape)
                return self._blocks.run(layer, packed, store).flatten(0, 1)[: chunk.size]

        if wanted is not None and not watched and 2 * len(wanted) <= len(x):
            for chunk in level.chunks(self._device):
                with suppress(EnoughRun):
                    run(chunk, keys_only=True)
        else:
            wanted = None
        for chunk in level.chunks(self._device, wanted):
            out = run(chunk)
            x = x.to(out)
            put(x, chunk.nodes, out)  # in place: later chunks need only this one's keys and values
        return x, torch.cat(seen) if watched else None
