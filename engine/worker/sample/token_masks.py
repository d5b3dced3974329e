"""Token masks: what grammars and other constraints allow next. The host works these out."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from itertools import groupby

import numpy as np

from engine.errors import EngineError
from engine.ipc.mailbox import Address
from engine.protocol.core_request import LogitsParams
from engine.protocol.messages import RequestReady, StepResult, Submit
from engine.structured_output.matcher import Matcher
from engine.structured_output.matching import Grammars
from engine.worker.request_states import Needs
from engine.worker.spec_decode.speculator import SpeculatorBase
from engine.worker.step import Step

_ERRORS = EngineError, RuntimeError  # xgrammar raises the second


class AllowedTokens:
    """Follows one reply, and combines everything that forbids tokens outright into one mask."""

    def __init__(self, params: LogitsParams, stops: list[int], matcher: Matcher | None) -> None:
        self._params, self._stops, self._matcher = params, stops, matcher
        self._generated, self._latest = 0, tuple[int, ...]()
        self._bad_endings = defaultdict[tuple[int, ...], list[int]](list)
        for *start, last in params.bad_words:
            self._bad_endings[tuple(start)].append(last)
        self._reach = max(map(len, self._bad_endings), default=0)

    def accept(self, token: int) -> bool:
        """Returns False if the grammar rejects the token."""
        self._generated += 1
        if self._reach:
            self._latest = (*self._latest, token)[-self._reach :]
        return not self._matcher or self._matcher.accept(token)

    def fill_with_drafts(self, masks: np.ndarray, drafts: list[int]) -> tuple[int, str] | None:
        """Write the next mask, and one to follow each draft. Returns the first to fail, and why."""
        ahead, accepted = copy(self) if drafts else self, 0
        try:
            ahead.fill(masks[0])
            while accepted < len(drafts) and ahead.accept(drafts[accepted]):
                accepted += 1
                ahead.fill(masks[accepted])
        except _ERRORS as error:
            return accepted, str(error)
        finally:
            if accepted and self._matcher:
                self._matcher.rollback(accepted)
        return None

    def fill(self, mask: np.ndarray) -> None:
        params, latest, words = self._params, self._latest, len(mask)
        mask[:] = -1
        if self._matcher:
            self._matcher.fill_bitmask(mask)
        elif params.first_tokens and not self._generated:
            mask &= _mask_of(params.first_tokens, words)
        starts = (latest[at:] for at in range(len(latest) + 1))
        banned = [token for start in starts for token in self._bad_endings.get(start, ())]
        if params.allowed_tokens:
            mask &= _mask_of(params.allowed_tokens, words)
        if banned:
            mask &= ~_mask_of(banned, words)
        if (params.allowed_tokens or banned) and not mask.any():
            raise EngineError("bad_words and the other constraints leave no token to go on with")
        if self._generated < params.min_tokens:
            # If only end tokens are allowed, the reply ends, even before `min_tokens`.
            without_stops = mask & ~_mask_of(self._stops, words)
            mask[:] = without_stops if without_stops.any() else mask


class TokenMasks:
    """Loads each request's grammar in the background, then sends `RequestReady`."""

    def __init__(
        self, scheduler: Address[RequestReady], tasks: asyncio.TaskGroup, speculator: SpeculatorBase
    ) -> None:
        self._scheduler, self._tasks, self._speculator = scheduler, tasks, speculator
        self._building: dict[int, asyncio.Task[None]] = {}
        self._ready: dict[int, AllowedTokens] = {}
        self._grammars: Grammars | None = None

    def add_request(self, submit: Submit) -> None:
        if (params := submit.core_request.logits_params) and params.needs_mask:
            self._building[submit.request_id] = self._tasks.create_task(self._build(submit, params))

    def remove_request(self, request_id: int) -> None:
        self._ready.pop(request_id, None)
        if task := self._building.pop(request_id, None):
            task.cancel()

    def fill(self, step: Step, masks: np.ndarray) -> None:
        """Write a mask for each row that needs one. The step before must have been accepted."""
        for chunk, rows in groupby(step.rows_needing(Needs.MASK), lambda row: row[1]):
            drafts, (row, _) = step.layout.drafts.get(chunk.request_index, []), next(rows)
            if failure := self._ready[chunk.request_id].fill_with_drafts(masks, drafts):
                step.row_errors[row + failure[0]] = failure[1]
            masks = masks[1 + len(drafts) :]

    def accept(self, step: Step, result: StepResult) -> None:
        if masked := dict(step.rows_needing(Needs.MASK)):
            for row, token in zip(step.kept_rows.tolist(), result.sampled, strict=True):
                if row in masked:
                    self._ready[masked[row].request_id].accept(token.token_id)

    async def _build(self, submit: Submit, params: LogitsParams) -> None:
        request_id, matcher = submit.request_id, None
        try:
            if params.grammars and params.vocabulary:
                self._grammars = self._grammars or Grammars(params.vocabulary)
                matcher = await asyncio.to_thread(self._grammars.matcher, params.grammars)
                guesser = await asyncio.to_thread(self._grammars.guesser, params.grammars)
                self._speculator.add_grammar(request_id, guesser)
            allowed = AllowedTokens(params, submit.core_request.end_tokens, matcher)
            for token in submit.output:
                allowed.accept(token)
        except Exception as error:
            self._scheduler.send(RequestReady(request_id, f"the grammar did not load: {error}"))
        else:
            self._ready[request_id] = allowed
            self._scheduler.send(RequestReady(request_id))


def _mask_of(tokens: Sequence[int], words: int) -> np.ndarray:
    bits = np.zeros(32 * words, np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
