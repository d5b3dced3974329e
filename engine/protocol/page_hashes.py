"""The keys of one request's pages."""

from collections import defaultdict

from engine.protocol.core_request import CoreRequest
from tiers.keys import KEY_BYTES, adapted_key, page_key, root_key, salted_key, tenant_digest


class PageHashes:
    """A hash chain from the model's `root` key, like vLLM's block hashes. Computed on demand.

    `root` may be followed by the key of a tower, which enters only the pages of images and clips.
    """

    def __init__(self, root: bytes, core_request: CoreRequest, page_size: int) -> None:
        self.keys: list[bytes] = []
        root, tower = root[:KEY_BYTES], root[KEY_BYTES:]
        if core_request.short_rope:
            root = root_key({"parent": root.hex(), "short_rope": core_request.short_rope})
        root = adapted_key(root, core_request.adapter.digest) if core_request.adapter else root
        self._root = salted_key(root, core_request.cache_salt)
        self.page_size, self.tenant = page_size, tenant_digest(core_request.cache_salt)
        self._media: defaultdict[int, bytes] = defaultdict(bytes)
        for media in core_request.media:
            for start, count in media.spans:
                label = b"%b %d %d %b" % (media.kind.encode(), start, count, media.digest)
                label += tower if media.needs_tower else b""
                for page in range(start // page_size, (start + count - 1) // page_size + 1):
                    self._media[page] += label

    def extend(self, tokens: list[int], count: int) -> list[bytes]:
        """Hash the first `count` pages of `tokens`, and return all the keys computed so far."""
        keys, size = self.keys, self.page_size
        for page in range(len(keys), count):
            content = tokens[page * size : (page + 1) * size], self._media.get(page, b"")
            keys.append(page_key(keys[-1] if keys else self._root, *content))
        return keys
