"""The lines of a JSONL file, however it was saved."""

import codecs
import io
import json
from collections.abc import Iterator

# Bytes that cannot be decoded must spoil their own line and no other. They are read as a lone
# surrogate, which is encoded again as something that is not UTF-8.
_MARK = "kvtier.mark"
codecs.register_error(_MARK, lambda error: ("\udcff", error.end))


def read_lines(file: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, as UTF-8, with the number that an editor would show."""
    encoding = json.detect_encoding(file.peek(4))
    with io.TextIOWrapper(file, encoding, errors=_MARK) as text:
        for number, line in enumerate(text, 1):
            if content := line.lstrip("\ufeff").strip():  # joined files have a BOM for each part
                yield number, content.encode(errors="surrogatepass")
