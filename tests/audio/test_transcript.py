"""From a window's tokens to segments and words."""

import pytest

from engine import Logprob
from engine.config import make_config
from engine.frontend.audio.transcript import Transcript
from engine.frontend.tokenizer import Tokenizer
from engine.models.config import read_config
from engine.protocol.results import DecodedWindow
from engine.protocol.speech import WindowFindings
from engine.worker.speech.loading import check_whisper


@pytest.fixture(scope="module")
def transcribed(tiny_whisper):
    """Takes texts and timestamps. Each byte of text lasts 0.1 seconds."""
    tokenizer = Tokenizer(tiny_whisper)
    _, info = check_whisper(make_config(model=tiny_whisper), read_config(tiny_whisper))

    def add(*parts, language="en"):
        tokens = []
        for part in parts:
            is_text = isinstance(part, str)
            tokens += tokenizer.encode(part, False) if is_text else [info.first_timestamp + part]
        findings = WindowFindings(0.0, None, list(range(0, 200, 5)))
        window = DecodedWindow(token_ids=tokens, logprobs=[Logprob(0, -1.0)], findings=findings)
        transcript = Transcript(tokenizer, info, duration=10)
        transcript.add(window, 400, language, 0)
        return transcript.seek, transcript.result(language, with_segments=True)

    return add


def test_an_open_segment_is_left_for_the_next_window(transcribed):
    seek, result = transcribed(0, " It's 5%, ok.", 70, 80, " And th")
    assert (seek, result.text) == (140, "It's 5%, ok.")
    assert [(segment.start, segment.end) for segment in result.segments] == [(0, 1.4)]
    words = [(word.word, word.start, word.end) for word in result.words]
    assert words == [("It's", 0, 0.5), ("5%", 0.5, 0.8), ("ok", 0.9, 1.2)]


def test_a_script_without_spaces_is_cut_between_characters(transcribed):
    seek, result = transcribed(0, "東", 20, 20, "京", 50, language="ja")
    assert (seek, [segment.text for segment in result.segments]) == (400, ["東", "京"])
    assert [(word.word, word.end) for word in result.words] == [("東", 0.3), ("京", 0.6)]
