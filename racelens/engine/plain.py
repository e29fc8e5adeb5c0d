"""Ordinary batched hooks on the whole bridge: slow, but right for any architecture and any user's hooks."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from racelens.engine.requests import Request, Site
from racelens.engine.session import Rows, Session, group_writes, hooked, last_cells, on_device, overwrite, pad
from racelens.engine.trie import ABSENT
from racelens.model import Model
from racelens.tokens import Tokens


class PlainSession(Session):
    """Runs every row from its first token each time, padded on the right, so positions are the natural ones."""

    def __init__(self, model: Model, requests: Sequence[Request]) -> None:
        super().__init__(model, requests)
        self._groups = group_writes(model, requests)
        self._tokens: list[Tokens] = [()] * len(requests)

    def fork(self, rows: Rows) -> Rows:
        self._tokens += [self._tokens[row] for row in rows]
        return super().fork(rows)

    def extend(
        self, rows: Rows, tokens: Sequence[Tokens], keep: Rows | int = 1, site: Site | None = None
    ) -> tuple[Float[Tensor, "state ..."], Int[np.ndarray, " kept"]]:
        for row, more in zip(rows, tokens, strict=True):
            self._tokens[row] += more
        table = pad([self._tokens[row] for row in rows])
        kept = last_cells(table, keep)
        positions = np.indices(table.shape)[1]
        hooks = [
            (point, partial(overwrite, change=group.change, layer=layer, rows=cells))
            for group in self._groups
            for cells in [group.find(self.request_of[rows], positions, table != ABSENT).spread(table.size)]
            for layer, point in group.points.items()
        ]
        seen: list[Tensor] = []

        def record(x: Float[Tensor, "cell ..."]) -> Float[Tensor, "cell ..."]:
            seen.append(x[kept].to(self.model.device))
            return x

        watched = [(self.model.hook_point(layer, site.hook), record) for layer in site.layers] if site else []
        with hooked([*hooks, *watched], table.shape):
            logits = self.model.bridge(
                on_device(np.maximum(table, 0), self.model.device),
                attention_mask=on_device(table != ABSENT, self.model.device).long(),
            )
        return torch.stack(seen, dim=1) if site else logits.flatten(0, 1)[kept], np.arange(len(kept))

    def logits(self, states: Float[Tensor, "state vocab"]) -> Float[Tensor, "state vocab"]:
        return states
