"""Decoding a reply one token at a time."""

from collections.abc import Set

from engine.frontend.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_CONTEXT = 4
_LONGEST_WAIT = 16  # a character has four bytes at most, so a longer run of them is just invalid


class Detokenizer:
    """Decodes incrementally. A token's text can depend on those before it, so a few are kept."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], hidden: Set[int] | None = None
    ) -> None:
        """`hidden` tokens have no text. By default those are the special ones."""
        self._hidden = tokenizer.special_tokens if hidden is None else hidden
        self._tokenizer = tokenizer
        self._context = [t for t in prompt[-_CONTEXT:] if t not in tokenizer.special_tokens]
        if tokenizer.decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._hidden:
            return ""
        alone = self._tokenizer.text_alone
        if alone and not self._held and _UNFINISHED not in (text := alone(token)):
            self._context = []
            return text
        self._held.append(token)
        text = self._text_of(self._held)
        if not text.endswith(_UNFINISHED):
            self._context, self._held = self._held, []
            return text
        if len(self._held) < _LONGEST_WAIT:
            return ""
        return self._release_all_but_last_character(text)

    def flush(self) -> str:
        text, self._held = self._text_of(self._held), []
        return text

    def _text_of(self, tokens: list[int]) -> str:
        before = self._tokenizer.decode(self._context)
        both = self._tokenizer.decode(self._context + tokens)
        return both[len(before) :] if both.startswith(before) else self._tokenizer.decode(tokens)

    def _release_all_but_last_character(self, text: str) -> str:
        """Cut the held tokens where no character is split, if there is such a place."""
        for cut in range(len(self._held) - 3, 0, -1):
            head = self._text_of(self._held[:cut])
            if head + self._tokenizer.decode(self._held[cut:]) == text:
                self._context, self._held = [], self._held[cut:]
                return head
        return ""
