"""What the engine can be asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from racelens.edits import Write
from racelens.tokens import Tokens


class Options(NamedTuple):
    """Answers to score, each as a continuation of the text so far and then `lead`."""

    answers: tuple[Tokens, ...]
    lead: Tokens = ()

    @property
    def n_fed(self) -> list[int]:
        """How many tokens each answer needs run: its last is only predicted."""
        return [len(self.lead) + len(answer) - 1 for answer in self.answers]


class Reply(NamedTuple):
    """How to decode. The numbers drawn for sampling depend on `seed` alone, never on the other requests.

    Decoding ends at a stop token, at `max_tokens`, or once `until(text so far)` is true. `then` is scored
    after the reply, and needs a lead.
    """

    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    until: Callable[[str], bool] | None = None
    then: Options | None = None


class Request(NamedTuple):
    """A prompt and its edits, with options to score straight after it, a reply to decode, or both."""

    tokens: Tokens
    writes: tuple[Write, ...] = ()
    options: Options | None = None
    reply: Reply | None = None

    def prefix(self, length: int) -> "Request":
        """The first tokens with only the writes that touch them, so that equal prefixes compare equal."""
        clipped = (
            write._replace(positions=tuple(at for at in write.positions if at < length))
            if write.positions
            else write
            for write in self.writes
        )
        return Request(self.tokens[:length], tuple(write for write in clipped if write.positions != ()))

    @property
    def branches(self) -> list[list[int]]:
        """For the options and for the reply, the lengths of the continuations that are run."""
        then = self.reply.then.n_fed if self.reply and self.reply.then else []
        return [
            self.options.n_fed if self.options else [],
            [self.reply.max_tokens] if self.reply else [],
            then,
        ]

    @property
    def length(self) -> int:
        """The longest that the sequence can grow."""
        options, reply, then = (max(lengths, default=0) for lengths in self.branches)
        return len(self.tokens) + max(options, reply + then)

    @property
    def growth(self) -> int:
        """An upper bound on the tokens run after the prompt, over all branches."""
        return sum(length + 1 for lengths in self.branches for length in lengths if length)


class Site(NamedTuple):
    """Where to read activations."""

    hook: str
    layers: tuple[int, ...]


LogProbs = Float[np.ndarray, " token"]


@dataclass(frozen=True)
class Outcome:
    """A request's results. Log probabilities are per token, and a reply leaves out its stop token."""

    options: list[LogProbs]
    reply: Tokens
    reply_logprobs: LogProbs
    then: list[LogProbs]
