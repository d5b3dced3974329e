"""One request's outputs, turned into deltas."""

from engine.messages import Output, Reuse, Submit
from engine.results import Delta, Usage
from engine.text.codec import Codec
from engine.text.detokenizer import Detokenizer
from engine.text.stops import StopFilter


class Reply:
    def __init__(self, codec: Codec, submit: Submit) -> None:
        self._detokenizer = Detokenizer(codec, submit.prompt)
        self._stops = StopFilter(submit.params.stop)
        self._prompt_tokens = len(submit.prompt)
        self._tokens = 0
        self._reuse = Reuse({}, None)

    def advance(self, output: Output) -> Delta:
        self._reuse = output.reuse or self._reuse
        text, count = "", 0
        for token in output.tokens:
            count += 1
            if not (output.finish == "stop" and count == len(output.tokens)):  # an end token
                text += self._stops.push(self._detokenizer.push(token))
            if self._stops.stopped:
                break
        if output.finish and not self._stops.stopped:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        self._tokens += count
        finish = "stop" if self._stops.stopped else output.finish
        usage = self._usage() if finish else None
        return Delta(text, output.tokens[:count], output.logprobs[:count], finish, usage)

    def _usage(self) -> Usage:
        return Usage(
            self._prompt_tokens, self._tokens, self._reuse.tokens_by_tier, self._reuse.miss
        )
