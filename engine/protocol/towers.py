"""What the scheduler and a worker's vision or audio tower tell each other."""

import msgspec

from engine.protocol.core_request import Media


class Embedded(msgspec.Struct, array_like=True):
    """A tower's output for `count` tokens of a prompt, from position `start`."""

    start: int
    count: int
    data: memoryview
    """A row for each token, in the type of the decoder's activations."""

    def within(self, start: int, end: int) -> "Embedded | None":
        """The part between these positions, if there is any."""
        first, last = max(0, start - self.start), min(self.count, end - self.start)
        if first >= last:
            return None
        size = len(self.data) // self.count
        return Embedded(self.start + first, last - first, self.data[first * size : last * size])


def embedded_within(parts: list[Embedded], start: int, end: int) -> list[Embedded]:
    return [inside for part in parts if (inside := part.within(start, end))]


class TowerInput(msgspec.Struct, array_like=True):
    """Some runs of an image or a clip. It gets one `TowerResult`, even if it is cancelled."""

    number: int
    media: Media
    runs: list[int]
    """Indices into `media.spans`, in order."""
    start: int
    """No position before this one is needed."""
    cache_salt: str | None
    private_seed: int | None
    """Set if the request may store nothing. Only requests with this seed share its embeddings."""


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class TowerPlan(_Message):
    inputs: list[TowerInput]
    cancelled: list[int]
    """The numbers of earlier inputs that nobody waits for any more."""
    turn_seconds: float
    """How long the tower may keep the device from the steps."""


class TowerResult(_Message):
    number: int
    embedded: list[Embedded]
    error: str | None = None


class TowerProgress(_Message):
    """The tower has worked this much longer, so a core that makes no step is not stuck."""

    seconds: float


def last_page_spans(media: Media, page_size: int) -> dict[int, tuple[int, int]]:
    """By run, the start and the count of the tokens that share a page with the text after them."""
    boundary = media.end - media.end % page_size
    return {
        run: (max(start, boundary), min(count, start + count - boundary))
        for run, (start, count) in enumerate(media.spans)
        if start + count > boundary
    }
