"""Writing grammars in llguidance's dialect of Lark, and asking llguidance about them.

An upper-case name is a terminal: a regular expression that the lexer matches greedily, with no
backtracking. A lower-case name is a rule of the parser.
"""

import itertools
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engine.protocol.grammar import refusal

T = TypeVar("T")

MAX_NAMES = 100_000
MAX_SECONDS = 10.0
# Above llguidance's defaults, to fit hundreds of tools. A mask still costs under a second.
LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=4_000_000,
    step_max_items=2_000_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,
)
ANY_TEXT = "/(?s:.*)/"

# Otherwise llguidance would allow only the tokenizer's own way to split a fixed text.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_THREAD = "grammar"
_STACK_BYTES = 512 << 20
_STACK_LOCK = threading.Lock()
_POSITION = re.compile(r"at \d+\(\d+\): (failed to compile JSON schema: )?")


class Lark:
    """Builds a grammar's text. Equal definitions share a name."""

    def __init__(self, markers: Mapping[str, int] | None = None) -> None:
        """`markers` are the control tokens that fixed text may hold, by their text."""
        self._markers = markers or {}
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, prefix: str = "r") -> str:
        check_time()
        self._count += 1
        if self._count > MAX_NAMES:
            raise refusal(f"the grammar is too large: it has over {MAX_NAMES} rules")
        return f"{prefix}{self._count}"

    def define(self, name: str, options: Iterable[str]) -> None:
        self._lines.append(f"{name}: {' | '.join(options)}")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def pieces(self, text: str) -> list[str | int]:
        """Split fixed text into plain text and the ids of its control tokens."""
        return [self._markers.get(piece, piece) for piece in self._marker.split(text) if piece]

    def fixed(self, text: str) -> str:
        """The Lark for fixed text. A control token in it must be generated as that very token."""
        return self.between(text, "", "")

    def between(self, before: str, body: str, after: str) -> str:
        """The Lark for a terminal's body between two fixed texts, in the fewest terminals."""
        first, last = (
            [literal(piece) if isinstance(piece, str) else piece for piece in self.pieces(text)]
            for text in (before, after)
        )
        parts = []
        for kind, run in itertools.groupby([*first, *filter(None, [body]), *last], type):
            if kind is str:
                parts.append(self.terminal(" ".join(map(str, run))))
            else:
                parts += [f"<[{token}]>" for token in run]
        return " ".join(parts)

    def text(self, start: str) -> str:
        return "\n".join([_NO_FORCING, f"start: {start}", *self._lines, ""])

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = self.new_name(prefix)
            self.define(name, [body])
        return self._names[prefix, body]


def literal(text: str) -> str:
    return json.dumps(text)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def all_of(parts: Iterable[str]) -> str:
    return f"({' & '.join(parts)})"


def times(least: int, most: int | None) -> str:
    if (least, most) == (0, None):
        return "*"
    return f"{{{least},{'' if most is None else most}}}"


def text_without(words: Iterable[str]) -> str:
    if found := [literal(word) for word in dict.fromkeys(words) if word]:
        return all_of([ANY_TEXT, f"~({ANY_TEXT} {either(found)} {ANY_TEXT})"])
    return ANY_TEXT


def on_deep_stack(work: Callable[[], T]) -> T:
    """Run `work` on a thread with a large stack, since llguidance compiles by deep recursion."""
    with ThreadPoolExecutor(1, _THREAD) as thread:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        try:
            return result.result()
        finally:
            del result  # or an error would be in a cycle with this frame, and keep its request


def check_time() -> None:
    """Refuse a grammar that takes too long. Each has a new thread, whose CPU clock times it."""
    if threading.current_thread().name.startswith(_THREAD) and time.thread_time() > MAX_SECONDS:
        raise refusal(f"the grammar took over {MAX_SECONDS:g} s to compile")


def fault_in(grammar: str) -> str:
    """Why llguidance refuses a grammar, or nothing."""
    check_time()
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return _POSITION.sub("", messages[0]).partition("\n   1 |")[0] if failed else ""


def fault_in_loading(grammar: str, vocabulary_size: int) -> str:
    """Like `fault_in`, but also builds a matcher, since some limits show only then."""
    matcher = LLMatcher(_byte_tokenizer(vocabulary_size), grammar, log_level=0, limits=LIMITS)
    fault = _POSITION.sub("", matcher.get_error()).partition("\n")[0]
    return "it is too large" if "u16::MAX" in fault else fault


@lru_cache(4096)
def is_empty(terminal: str) -> bool:
    """Whether no text matches a terminal's body. False if that is too costly to find out."""
    check_time()
    matcher = LLMatcher(_byte_tokenizer(0), f'start: T\nT: "a" {terminal}', log_level=0)
    return not matcher.is_error() and matcher.validate_tokens([ord("a")]) == 0


def tokenizer_of(
    texts: list[bytes], control_tokens: Iterable[int], end_tokens: list[int]
) -> LLTokenizer:
    tokens = _Tokens(texts, [*end_tokens, *control_tokens])
    return LLTokenizer(TokenizerWrapper(tokens), len(texts), end_tokens)


class _Tokens:
    """What llguidance reads of a tokenizer."""

    bos_token_id = None

    def __init__(self, texts: list[bytes], special_tokens: list[int]) -> None:
        self.eos_token_id, self.special_token_ids = special_tokens[0], special_tokens
        self.tokens = list(texts)
        for token in special_tokens:
            self.tokens[token] = b"<[%d]>" % token

    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes only to force tokens, which our grammars turn off."""
        return []


@cache
def _byte_tokenizer(least_size: int) -> LLTokenizer:
    texts = [bytes([byte]) for byte in range(256)] + [b""] * max(1, least_size - 256)
    return tokenizer_of(texts, (), [256])
