"""The audio routes, through a real server and the real OpenAI client."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

from benchmarks.speech import Transformers
from engine import LLM, Engine, InvalidRequest, TranscriptionParams
from engine.frontend.audio import transcript
from server.client import Client
from tests.support.http import client, serve, serve_here
from tests.support.whisper import encoded, melody

SHORT, LONG = encoded(melody(2)), encoded(melody(9, 44_100), 44_100, "FLAC")


@pytest.fixture(scope="module")
def server(tiny_whisper):
    with serve_here(tiny_whisper, dtype="float32") as running:
        yield running


@pytest.fixture(scope="module")
def api(server):
    with client(server) as opened:
        yield opened


def transcribe(api, file=SHORT, model="m", **fields):
    return api.audio.transcriptions.create(model=model, file=file, **fields)


def test_both_tasks_give_the_text_of_transformers(api, tiny_whisper, monkeypatch):
    monkeypatch.setattr(transcript, "_MAX_COMPRESSION_RATIO", 100)  # a random model repeats itself
    reference = Transformers(tiny_whisper)
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda file: transcribe(api, file), (SHORT, LONG)))
    assert [[reply.text] for reply in replies] == [reference.texts([f]) for f in (SHORT, LONG)]
    assert [reply.usage.seconds for reply in replies] == [2, 9]
    assert transcribe(api, response_format="text") == replies[0].text + "\n"
    translation = api.audio.translations.create(model="m", file=SHORT)
    assert [translation.text] == reference.texts([SHORT], task="translate")


def test_subtitles_have_the_times_of_the_segments(api):
    fields = {"language": "fr", "timestamp_granularities": ["word", "segment"]}
    verbose = transcribe(api, LONG, response_format="verbose_json", **fields)
    assert (verbose.language, verbose.duration) == ("french", 9)
    times = [time for word in verbose.words for time in (word.start, word.end)]
    assert times and all(0 <= time <= 9 for time in times)
    srt, vtt = (transcribe(api, LONG, response_format=f, language="fr") for f in ("srt", "vtt"))
    spans = [f"00:00:{s.start:06.3f} --> 00:00:{s.end:06.3f}" for s in verbose.segments]
    assert vtt.startswith("WEBVTT\n\n") and re.findall(r"(.* --> .*)\n.+\n\n", vtt) == spans
    cues = [(str(number), span.replace(".", ",")) for number, span in enumerate(spans, 1)]
    assert re.findall(r"(\d+)\n(.*)\n.+\n\n", srt) == cues


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": SHORT[:999]}, "file"),
        ({"language": "tlh"}, "language"),
        ({"temperature": -1}, "temperature"),
        ({"prompt": "<|en|>"}, "prompt"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"stream": True}, "stream"),
        ({"include": ["logprobs"]}, "include"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(api, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        transcribe(api, **fields)
    assert refusal.value.param == param


def test_a_bad_form_is_refused_and_an_unknown_field_is_named(server):
    url, kind = f"{server.url}/v1/audio/transcriptions", "multipart/form-data; boundary=b"
    cut = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nRIFF'
    for body in (b"", b"no parts", cut):
        assert requests.post(url, body, headers={"Content-Type": kind}).status_code == 400
    assert "one file" in requests.post(url, files={"audio": SHORT}).text
    assert requests.post(url, files={"file": bytes(33 << 20)}).status_code == 413
    reply = requests.post(url, {"colour": "red"}, files={"file": SHORT})
    assert reply.ok and reply.headers["X-Kvtier-Ignored-Fields"] == "colour"
    assert server.settle()["generated_tokens"] > 0


async def test_our_client_transcribes_and_translates(server, api, tmp_path):
    (path := tmp_path / "short.wav").write_bytes(SHORT)
    async with Client(server.url) as ours:
        plain = await ours.transcribe(path)
        timed = await ours.transcribe(SHORT, TranscriptionParams(timestamps="word", language="de"))
        english = await ours.with_model("m").transcribe(
            SHORT, TranscriptionParams(task="translate")
        )
        with pytest.raises(InvalidRequest, match="cannot read"):
            await ours.transcribe(tmp_path / "absent.wav")
        with pytest.raises(InvalidRequest, match="language"):
            await ours.transcribe(SHORT, TranscriptionParams(language="elvish"))
        with pytest.raises(InvalidRequest, match="absent"):
            await ours.with_model("absent").transcribe(SHORT)
    assert (plain.text, plain.duration, plain.segments) == (transcribe(api).text, 2, [])
    assert timed.language == "de" and timed.segments and timed.words
    assert english.text == api.audio.translations.create(model="m", file=SHORT).text != plain.text


def test_whisper_neither_generates_nor_embeds(api):
    with pytest.raises(openai.BadRequestError, match="can only transcribe"):
        api.completions.create(model="m", prompt="Hello")
    with pytest.raises(openai.BadRequestError, match="can only transcribe"):
        api.embeddings.create(model="m", input="Hello")


@pytest.mark.full
def test_whisper_as_an_extra_model(api, tiny, tiny_whisper):
    entry = f'{{"name": "whisper-1", "model": "{tiny_whisper}", "dtype": "float32"}}'
    with serve(tiny, extra_models=[entry]) as both, client(both) as other:
        unnamed = requests.post(f"{both.url}/v1/audio/transcriptions", files={"file": SHORT})
        named = transcribe(other, model="whisper-1")
        assert unnamed.json()["text"] == named.text == transcribe(api).text
        native = requests.post(f"{both.url}/native/transcribe", files={"file": SHORT})
        assert native.json()["text"] == named.text
        assert other.completions.create(model="m", prompt="Hello", max_tokens=1).choices
        assert requests.get(f"{both.url}/metrics").ok
        with pytest.raises(openai.BadRequestError, match="cannot transcribe"):
            transcribe(other)
        with pytest.raises(openai.NotFoundError, match="whisper-1"):
            transcribe(other, model="absent")


@pytest.mark.full
def test_python_takes_bytes_and_paths_on_replicas(api, tiny_whisper, tmp_path):
    (path := tmp_path / "long.flac").write_bytes(LONG)
    with LLM(tiny_whisper, dtype="float32", device="cpu", dp=2) as llm:
        results = llm.transcribe([SHORT, path], TranscriptionParams(language="de"))
        with pytest.raises(InvalidRequest, match="clip 1: cannot read"):
            llm.transcribe([SHORT, tmp_path / "absent.wav"])
    expected = [transcribe(api, file, language="de").text for file in (SHORT, LONG)]
    assert [result.text for result in results] == expected


@pytest.mark.full
async def test_a_cancelled_clip_gives_its_slot_back(tiny_whisper, cores_here):
    async with Engine(tiny_whisper, dtype="float32", device="cpu", max_num_seqs=1) as engine:
        expected = await engine.transcribe(SHORT)
        steps = (await engine.stats())["steps"]
        task = asyncio.create_task(engine.transcribe(encoded(melody(600))))
        while (await engine.stats())["steps"] == steps:
            await asyncio.sleep(0.01)
        task.cancel()
        assert await engine.transcribe(SHORT) == expected
        stats = await engine.stats()
    assert (stats["running"], stats["queued"]) == (0, 0)
