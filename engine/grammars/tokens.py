"""A vocabulary as xgrammar sees it. The compiler and the core must build the very same one."""

import xgrammar
from transformers import AutoTokenizer

from engine.grammars.spec import Vocabulary


class Tokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        folder, size = vocabulary.tokenizer_folder, vocabulary.size
        trusted = vocabulary.trust_remote_code
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.ends = sorted({token for token in vocabulary.end_tokens if token < size})
        self.controls = {
            entry.content: token
            for token, entry in added.items()
            if entry.special and token < size and token not in self.ends
        }
        decoded = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=size, stop_token_ids=0
        )
        texts = decoded.decoded_vocab
        for token in self.controls.values():
            texts[token] = b""  # xgrammar never allows a token that has no text
        self.info = xgrammar.TokenizerInfo(texts, vocab_size=size, stop_token_ids=self.ends)
