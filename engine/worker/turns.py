"""A tower and the steps taking turns on one device.

Side by side they would fight for a CPU's cores, and each of a step's kernels would queue behind one
of the tower's on a GPU. So the tower holds up the compute stream, and only for a bounded time.
"""

import threading
import time

from engine.worker.devices.device import Stream


class Turns:
    """The event loop counts the steps, and the tower's thread calls `pause` and `end`."""

    def __init__(self, compute: Stream) -> None:
        self._compute = compute
        self._changed = threading.Condition()
        self._planned = self._reported = 0
        self._next_turn_after = 0
        """The next turn waits until this many steps have been reported."""
        self._turn: threading.Event | None = None
        self._deadline = 0.0

    def on_step_planned(self) -> None:
        self._planned += 1

    def on_step_reported(self) -> None:
        with self._changed:
            self._reported += 1
            self._changed.notify()

    def close(self) -> None:
        """No step will be reported any more."""
        with self._changed:
            self._planned = self._next_turn_after = 0
            self._changed.notify()

    def pause(self, seconds: float) -> None:
        """Return once the tower has the device, for a turn of `seconds`."""
        if self._turn and time.perf_counter() < self._deadline:
            return
        self.end()
        with self._changed:
            self._changed.wait_for(lambda: self._reported >= self._next_turn_after)
        begun, ended = threading.Event(), threading.Event()

        def hold() -> None:
            begun.set()
            ended.wait()

        self._compute(hold)
        begun.wait()
        self._turn, self._deadline = ended, time.perf_counter() + seconds

    def end(self) -> None:
        """A step with drafts or masks is queued in parts, and no turn may come between them all."""
        if self._turn:
            with self._changed:
                self._next_turn_after = min(self._planned, self._reported + 1)
            self._turn.set()
            self._turn = None
