"""Real weights, on speech from espeak-ng."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.speech import SENTENCES, Transformers, speak
from engine import LLM, TranscriptionParams
from engine.multimodal.audio.decoding import decode_audio
from tests.support.whisper import encoded

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
]
GERMAN = "Guten Morgen. Ich habe heute keine Zeit, weil ich in die Stadt fahren muss."


@pytest.fixture(scope="module", params=["openai/whisper-tiny", "openai/whisper-base"])
def sides(request):
    with LLM(request.param) as llm:
        yield llm, Transformers(request.param)


def test_greedy_text_is_that_of_transformers(sides):
    llm, reference = sides
    files = [*map(speak, SENTENCES[:2]), speak(GERMAN, "de"), speak(" ".join(SENTENCES))]
    results = llm.transcribe(files)
    assert [[result.text] for result in results] == [reference.texts([file]) for file in files]
    assert [result.language for result in results] == ["en", "en", "de", "en"]
    assert results[-1].duration > 40 and "snow" in results[-1].text


def test_a_translation_with_a_prompt_is_that_of_transformers(sides):
    llm, reference = sides
    file, prompt = speak(GERMAN, "de"), "A talk about the day."
    (result,) = llm.transcribe(file, TranscriptionParams(task="translate", prompt=prompt))
    ids = reference.processor.get_prompt_ids(prompt, return_tensors="pt")
    assert [result.text] == reference.texts([file], task="translate", prompt_ids=ids)


def test_words_lie_within_the_sentence_that_has_them(sides):
    first, second = (decode_audio(speak(sentence)) for sentence in SENTENCES[2:4])
    file = encoded(np.concatenate([first, np.zeros(32_000, np.float32), second]))
    (result,) = sides[0].transcribe(file, TranscriptionParams(timestamps="word"))
    words, gap = {word.word: word for word in result.words}, len(first) / 16_000
    assert 0 < words["office"].start < words["morning"].start < words["morning"].end < gap
    assert gap + 2 < words["sister"].start < words["house"].start < words["house"].end < gap + 5


def test_a_long_pause_gets_no_words(sides):
    speech = decode_audio(speak(SENTENCES[0]))
    hiss = np.random.default_rng(0).normal(0, 0.002, 880_000)
    file = encoded(np.concatenate([speech, hiss, speech]))
    (result,) = sides[0].transcribe(file, TranscriptionParams(timestamps="segment"))
    assert result.segments[-1].end > 60 and not [s for s in result.segments if 20 < s.start < 45]


def test_int8_weights_hear_the_same_words():
    with LLM("openai/whisper-tiny", quantization="int8") as llm:
        (result,) = llm.transcribe(speak(SENTENCES[3]), TranscriptionParams(timestamps="word"))
    assert {"sister", "house", "river", "cat"} <= {word.word for word in result.words}


def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.transcription", "--clips=1", "--rounds=1"]
    lines = subprocess.check_output([*command, "--workloads=single", "--json"]).splitlines()
    (row,) = map(json.loads, lines)
    assert row["ratio"] > 0 and row["same_text"] == 1
