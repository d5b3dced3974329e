"""Prompts to tokens, and tokens to text."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.errors import EngineError, InvalidRequest

Messages = Sequence[Mapping[str, Any]]

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


class Codec:
    """A model's tokenizer and chat template. Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        if not has_tokenizer(folder):
            raise EngineError(f"{folder} has no tokenizer: name one with the tokenizer setting")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise EngineError(f"cannot load the tokenizer in {folder}: {cause}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self.end_tokens = {self._tokenizer.eos_token_id} - {None}
        self._bos = self._tokenizer.bos_token_id

    def encode(self, text: str) -> list[int]:
        """With the tokens that the model expects around a prompt, but never two BOS."""
        (encoding,) = self._backend.encode_batch_fast([text])  # this form releases the GIL
        tokens = encoding.ids
        doubled = encoding.special_tokens_mask[:2] == [1, 0] and tokens[:2] == [self._bos] * 2
        return tokens[1:] if doubled else tokens

    def encode_chat(self, messages: Messages) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("this model has no chat template: send a plain prompt", "messages")
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, return_dict=False, **self._chat_options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(
                f"the chat template refused the messages: {error}", "messages"
            ) from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    @cached_property
    def _chat_options(self) -> dict[str, bool]:
        """Control tokens typed in a message stay text, where transformers can see to that."""
        known = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return dict.fromkeys({"sanitize_control_tokens"} & known.keys(), True)


class NoCodec(Codec):
    """For random weights with no tokenizer: prompts are token ids, and a token's text is its id."""

    def __init__(self) -> None:
        self.special_tokens = frozenset()
        self.end_tokens = set()

    def encode(self, text: str) -> list[int]:
        raise InvalidRequest("this model has no tokenizer: send token ids", "prompt")

    def encode_chat(self, messages: Messages) -> list[int]:
        raise InvalidRequest("this model has no tokenizer: send token ids", "messages")

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(f" {token}" for token in tokens)
