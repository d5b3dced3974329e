"""Page keys. A key names everything that a page's bytes depend on, so equal keys mean equal KV."""

import hashlib
import struct
from collections.abc import Mapping, Sequence

KEY_BYTES = 32

_KEY_FORMAT = b"1"  # not the version of a cache folder: a new one must keep the old keys


def root_key(identity: Mapping[str, str]) -> bytes:
    """The parent of all first pages. `identity` holds all that changes KV, weights included."""
    fields = (_field(name, value.encode()) for name, value in sorted(identity.items()))
    return _digest(_field("format", _KEY_FORMAT), *fields)


def salted_key(root: bytes, salt: str | None) -> bytes:
    """The root of the requests that share a `cache_salt`."""
    return root if salt is None else _digest(_field("parent", root), _field("salt", salt.encode()))


def tenant_digest(salt: str | None) -> bytes:
    """Stored beside a page, so that a salt's pages of every model can be erased. No key has it."""
    return b"" if salt is None else _digest(_field("tenant", salt.encode()))


def adapted_key(root: bytes, adapter: str) -> bytes:
    """The root of the requests that use the adapter with this digest."""
    return _digest(_field("parent", root), _field("adapter", adapter.encode()))


def page_key(parent: bytes, tokens: Sequence[int], media: bytes = b"") -> bytes:
    """`media` identifies the images or embeddings behind the page's placeholder tokens."""
    packed = struct.pack(f"<{len(tokens)}I", *tokens)
    media_field = _field("media", media) if media else b""
    # The same bytes as from `_field`, in one step, since this runs for every page.
    fields = b"parent:%d:%btokens:%d:%b%b" % (len(parent), parent, len(packed), packed, media_field)
    return hashlib.sha256(fields).digest()


def _field(tag: str, value: bytes) -> bytes:
    return b"%b:%d:%b" % (tag.encode(), len(value), value)


def _digest(*fields: bytes) -> bytes:
    return hashlib.sha256(b"".join(fields)).digest()
