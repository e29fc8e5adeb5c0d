"""From prompts to tokens and back, exactly as the model's own tokenizer and chat template do it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from racelens.errors import InputError
from racelens.prompts import Chat, Prompt, as_prompts, find_word, transcript

Tokens = tuple[int, ...]
Span = tuple[int, int]
WordToken = Literal["first", "last"]

_SLOT = "\ue000"  # a private-use character, to stand for a message while the template is studied


@dataclass(frozen=True)
class Encoded:
    """A prompt's tokens, and each one's span in `text`, where the chat template's own words are blanked."""

    tokens: Tokens
    text: str
    spans: Sequence[Span]
    # A sweep asks for the same words once for each of its edits.
    _found: dict[tuple[str, str], tuple[int, ...]] = field(default_factory=dict, init=False, compare=False)

    def covering(self, span: Span) -> list[int]:
        """The positions of the tokens that hold any of these characters."""
        return [at for at, (start, end) in enumerate(self.spans) if start < span[1] and end > span[0]]

    def positions(self, word: str, token: WordToken = "last") -> tuple[int, ...]:
        """The position that stands for each occurrence of a word."""
        if token not in ("first", "last"):
            raise InputError(f'token is "first" or "last", not {token!r}.')
        if (word, token) not in self._found:
            end = 0 if token == "first" else -1
            self._found[word, token] = tuple(self.covering(span)[end] for span in find_word(self.text, word))
        return self._found[word, token]


def require_words(prompts: Sequence[Encoded], words: Iterable[str]) -> None:
    """Refuse a word that is in none of the prompts: it would otherwise measure or edit nothing."""
    for word in words:
        if not any(find_word(prompt.text, word) for prompt in prompts):
            raise InputError(
                f"The word {word!r} is in none of the prompts. "
                "Words are matched whole and case-sensitively: check its spelling."
            )


class Encoder:
    """A transformers tokenizer, with what racelens needs to address tokens by word."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._control = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def render(self, prompt: Prompt) -> str:
        """The text that the model reads. Without a chat template, a chat is a plain transcript."""
        if isinstance(prompt, str):
            return prompt
        if not self.has_template:
            return transcript(prompt)
        try:
            text = self.tokenizer.apply_chat_template(
                prompt.messages(), tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            if prompt.system is None:
                raise InputError(f"The model's chat template refused the prompt: {error}") from error
            # Gemma's template has no system role; its makers advise opening the user's turn with it.
            return self.render(Chat(f"{prompt.system}\n\n{prompt.user}", prefill=prompt.prefill))
        return text + prompt.prefill

    def encode(self, prompts: Prompt | Iterable[Prompt]) -> list[Encoded]:
        listed = as_prompts(prompts)
        distinct = {prompt: self._encode(prompt) for prompt in dict.fromkeys(listed)}
        return [distinct[prompt] for prompt in listed]

    def gap_after(self, prompt: Prompt) -> str:
        """The space that a word needs to follow this prompt, unless it starts a line."""
        return "" if self.render(prompt).endswith("\n") else " "

    def continuation(self, text: str, control: bool = False) -> Tokens:
        """The tokens of text that follows other tokens, which it may not merge with."""
        # Some tokenizers put a space before the start of a text, so the text must not come first.
        anchor, joined = self._split("\n")[0], self._split("\n" + text, control=control)[0]
        return (
            joined[len(anchor) :]
            if joined[: len(anchor)] == anchor
            else self._split(text, control=control)[0]
        )

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of generated tokens, without special tokens and with its leading space."""
        decode = self.tokenizer.backend_tokenizer.decode
        anchor, skip = self._anchor
        return decode([*anchor, *tokens], skip_special_tokens=True)[skip:]

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each generated token's text. A character spread over several tokens goes to the last."""
        anchor, _ = self._anchor
        return self._stream([*anchor, *tokens], skip_special_tokens=True)[len(anchor) :]

    def from_tokens(self, tokens: Sequence[int]) -> Encoded:
        """The inverse of `encode`, for tokens that the user made."""
        pieces, spans, end = self._stream(tokens, skip_special_tokens=False), [], 0
        for piece in pieces:
            spans.append((end, end + max(len(piece), 1)))
            end += len(piece)
        return Encoded(tuple(tokens), self._blank_template("".join(pieces)), spans)

    def _encode(self, prompt: Prompt) -> Encoded:
        text = self.render(prompt)
        if isinstance(prompt, str):
            tokens, spans = self._split(text, add_special=True, control=True)
        elif not self.has_template:
            tokens, spans = self._split(text, add_special=True)
        elif self._control.search(str(prompt)):
            tokens, spans = self._split_around_template(prompt, text)
        else:
            tokens, spans = self._split(text, control=True)
        if not tokens:
            raise InputError("A prompt is empty. Give each prompt some text.")
        return Encoded(tokens, self._blank_template(text), spans)

    def _split(
        self, text: str, add_special: bool = False, control: bool = False
    ) -> tuple[Tokens, list[Span]]:
        """Tokens and their spans. Only with `control` does a special token's name become that token."""
        encoded = self.tokenizer(
            text,
            add_special_tokens=add_special,
            split_special_tokens=not control,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        return tuple(encoded["input_ids"]), encoded["offset_mapping"]

    def _split_around_template(self, prompt: Chat, text: str) -> tuple[Tokens, list[Span]]:
        """Tokenise a chat whose messages name control tokens, so that only the template's own are real."""
        parts = {name: part for name, part in vars(prompt).items() if part}
        disarmed = {name: self._control.sub(lambda m: "x" * len(m[0]), part) for name, part in parts.items()}
        real = [match.span() for match in self._control.finditer(self.render(replace(prompt, **disarmed)))]
        edges = [0, *(edge for span in real for edge in span), len(text)]
        tokens: Tokens = ()
        spans: list[Span] = []
        for index, start in enumerate(edges[:-1]):
            run, run_spans = self._split(text[start : edges[index + 1]], control=index % 2 == 1)
            tokens += run
            spans += [(start + left, start + right) for left, right in run_spans]
        return tokens, spans

    def _stream(self, tokens: Sequence[int], skip_special_tokens: bool) -> list[str]:
        stream = DecodeStream(skip_special_tokens=skip_special_tokens)
        return [stream.step(self.tokenizer.backend_tokenizer, token) or "" for token in tokens]

    def _blank_template(self, text: str) -> str:
        for fragment in self._template_fragments:
            text = text.replace(fragment, " " * len(fragment))
        return text

    @cached_property
    def _template_fragments(self) -> list[str]:
        """What the template writes around messages: role names and a default system prompt are not the user's."""
        frames = (self.render(Chat(_SLOT, system)) for system in (None, _SLOT))
        return sorted({part for frame in frames for part in frame.split(_SLOT) if part.strip()}, key=len)[
            ::-1
        ]

    @cached_property
    def _anchor(self) -> tuple[Tokens, int]:
        """Tokens to decode after, and their text's length: some decoders drop a text's first space."""
        tokens = self._split("a")[0]
        return tokens, len(self.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True))
