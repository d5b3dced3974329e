"""Whisper against transformers, with the core in this process."""

import asyncio
import contextlib
import json
import shutil

import numpy as np
import pytest
import torch
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from benchmarks.speech import Transformers
from engine import EngineError, InvalidRequest, TranscriptionParams
from engine.config import make_config
from engine.core.engine_core import run_core
from engine.frontend.audio import transcript
from engine.frontend.audio.transcriber import Transcriber
from engine.frontend.output_processor import OutputProcessor
from engine.frontend.tokenizer import Tokenizer
from engine.ipc.mailbox import Mailbox
from engine.models.config import read_config
from engine.multimodal.audio.decoding import decode_audio
from engine.protocol import messages as m
from engine.worker.preflight import check_model
from tests.support.whisper import TOKENS, encoded, melody, save_tiny_whisper

CLIPS = [encoded(melody(seconds, seed=seed)) for seed, seconds in enumerate((1, 4, 2.5))]
LONG = encoded(melody(11, seed=9))


class Whisper:
    def __init__(self, folder):
        self.inbox, self.ready = Mailbox(), asyncio.Future()
        self.tokenizer, self.answers, self.windows = Tokenizer(folder), [], []

    def send(self, message):
        if isinstance(message, m.Ready):
            self.transcriber = Transcriber(message, self.tokenizer, self._generate, None)
            self.ready.set_result(message)
        for output in getattr(message, "outputs", ()):
            self.answers[output.request_id].set_result(output)

    async def _generate(self, request):
        self.inbox.send(request.submit(len(self.answers), 0))
        self.answers.append(answer := asyncio.Future())
        self.windows.append(OutputProcessor(self.tokenizer, request, 0).advance(await answer))
        return self.windows[-1:]

    def __call__(self, clip, **params):
        return self.transcriber.transcribe(clip, TranscriptionParams(**params))


@contextlib.asynccontextmanager
async def open_whisper(folder, **settings):
    config = make_config(model=folder, **{"dtype": "float32", "device": "cpu"} | settings)
    whisper = Whisper(folder)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(run_core(m.StartCore(config, str(folder)), whisper.inbox, whisper))
        await whisper.ready
        yield whisper
        whisper.inbox.send(m.Closed())


@pytest.fixture(scope="module")
def reference(tiny_whisper):
    return Transformers(tiny_whisper)


@pytest.mark.parametrize(
    ("kernels", "length"),
    [("cpu", 40), *(pytest.param(k, 7, marks=pytest.mark.full) for k in ("reference", "cuda"))],
)
async def test_tokens_and_logprobs_are_those_of_transformers(tmp_path, kernels, length):
    reference = Transformers(save_tiny_whisper(tmp_path, length))
    async with open_whisper(tmp_path, kernels=kernels, enforce_eager=kernels != "cpu") as ours:
        result = await ours(CLIPS[0])
    options = {"return_dict_in_generate": True, "output_scores": True}
    expected = reference.generate([decode_audio(CLIPS[0])], **options)
    (window,), tokens = ours.windows, expected.sequences[0].tolist()
    assert (TOKENS[result.language], window.token_ids) == (tokens[1], tokens[4:])
    logprobs = torch.cat(expected.scores).log_softmax(1).max(1).values.tolist()
    assert [entry.logprob for entry in window.logprobs] == pytest.approx(logprobs, abs=2e-3)


async def test_a_long_clip_has_the_segments_of_transformers(tiny_whisper, reference):
    async with open_whisper(tiny_whisper) as ours:
        result = await ours(
            LONG, timestamps="segment", task="translate", prompt="Hi", language="de"
        )
    options = {"task": "translate", "language": "de", "return_segments": True}
    options["prompt_ids"] = reference.processor.get_prompt_ids("Hi", return_tensors="pt")
    (expected,) = reference.generate([decode_audio(LONG)], **options)["segments"]
    assert len({segment.seek for segment in result.segments}) > 2
    assert [(s.start, s.end) for s in result.segments] == [
        pytest.approx((min(float(s["start"]), 11), min(float(s["end"]), 11))) for s in expected
    ]
    assert [t for s in result.segments for t in s.tokens if t < 256] == [
        t for s in expected for t in s["tokens"].tolist() if t < 256
    ]


async def test_tokens_start_where_cross_attention_puts_them(tiny_whisper):
    async with open_whisper(tiny_whisper) as ours:
        await ours(CLIPS[2], timestamps="word", language="en")
    window, reference = ours.windows[0], Transformers(tiny_whisper)
    opening = [TOKENS[name] for name in ("startoftranscript", "en", "transcribe", "notimestamps")]
    tokens = torch.tensor([opening + [token for token in window.token_ids if token < 256]])
    inputs = reference.processor(decode_audio(CLIPS[2]), sampling_rate=16_000, return_tensors="pt")
    reference.model.set_attn_implementation("eager")
    with torch.no_grad():
        output = reference.model(**inputs, decoder_input_ids=tokens, output_attentions=True)
    heads = torch.stack([output.cross_attentions[0][0, 1], output.cross_attentions[1][0, 0]])
    heads = heads[..., :125] / heads[..., :125].sum(-1, keepdim=True)
    heads = (heads - heads.mean(1, keepdim=True)) / heads.std(1, keepdim=True, correction=0)
    rows, columns = _dynamic_time_warping(-_median_filter(heads, 7).mean(0)[3:].double().numpy())
    assert window.findings.token_starts == columns[np.diff(rows, prepend=-1) > 0].tolist()
    no_speech = output.logits[0, 0].softmax(0)[TOKENS["nospeech"]].item()
    assert window.findings.no_speech_prob == pytest.approx(no_speech, rel=1e-2)


async def test_silence_has_no_text_and_does_not_decide_the_language(tiny_whisper):
    late = encoded(np.concatenate([np.zeros(66_000, "f"), melody(1)]))
    async with open_whisper(tiny_whisper) as ours:
        result = await ours(late, timestamps="segment")
    assert all(window.findings.language_token for window in ours.windows[:2])
    assert ours.windows[0].text and min(segment.seek for segment in result.segments) == 400


async def test_unsure_text_without_speech_is_dropped(tiny_whisper, monkeypatch):
    monkeypatch.setattr(transcript, "_NO_SPEECH_PROB", 0)
    async with open_whisper(tiny_whisper) as ours:
        assert not (await ours(CLIPS[0])).text
        monkeypatch.setattr(transcript, "_UNSURE_LOGPROB", -100)
        assert (await ours(CLIPS[0])).text


async def test_text_that_repeats_itself_is_replaced_only_by_a_sure_retry(tiny_whisper, monkeypatch):
    async with open_whisper(tiny_whisper) as ours:
        greedy = (await ours(CLIPS[0], timestamps="segment")).segments[0]
        monkeypatch.setattr(transcript, "_MAX_COMPRESSION_RATIO", greedy.compression_ratio - 1e-6)
        assert (await ours(CLIPS[0], timestamps="segment")).segments[0] == greedy
        monkeypatch.setattr(transcript, "_UNSURE_LOGPROB", -100)  # a random model is never sure
        again = await ours(CLIPS[0], timestamps="segment")
        assert again == await ours(CLIPS[0], timestamps="segment")
    assert greedy.temperature == 0 < again.segments[0].temperature


async def test_a_transcript_has_the_same_bits_in_any_batch(tiny_whisper):
    params = {"timestamps": "word", "prompt": "A prompt that is cut. " * 3, "temperature": 0.7}
    clips = [*CLIPS, LONG, *CLIPS]
    async with open_whisper(tiny_whisper, max_num_seqs=5) as ours:
        together = await asyncio.gather(*(ours(clip, seed=1, **params) for clip in clips))
        assert together == [await ours(clip, seed=1, **params) for clip in clips]
        assert together[0].text != (await ours(clips[0], seed=2, **params)).text


@pytest.mark.full
async def test_a_model_for_english_takes_no_language_or_task(tmp_path):
    absent = dict.fromkeys(("lang_to_id", "task_to_id", "alignment_heads", "forced_decoder_ids"))
    folder = save_tiny_whisper(tmp_path, is_multilingual=False, **absent)
    saved = json.loads((path := folder / "generation_config.json").read_text())
    path.write_text(json.dumps({name: v for name, v in saved.items() if name not in absent}))
    refused = {"task": "translate", "language": "de", "timestamps": "word"}
    async with open_whisper(folder) as ours:
        result = await ours(CLIPS[0], language="English")
        for (name, value), cause in zip(
            refused.items(), ("translate", "'de'", "heads"), strict=True
        ):
            with pytest.raises(InvalidRequest, match=cause):
                await ours(CLIPS[0], **{name: value})
    assert [result.text] == Transformers(folder).texts(CLIPS[:1])


@pytest.mark.full
@pytest.mark.parametrize("setting", [{"language": "french"}, {"forced_decoder_ids": [[1, 260]]}])
async def test_a_fine_tuned_models_own_language_is_the_default(tmp_path, setting):
    async with open_whisper(save_tiny_whisper(tmp_path, **setting), enforce_eager=True) as ours:
        assert (await ours(CLIPS[0], language="de")).language == "de"
        assert (await ours(CLIPS[0])).language == "fr"
    assert ours.windows[1].findings.language_token is None


def test_what_cannot_be_served_is_refused_by_name(tiny_whisper, tmp_path):
    for name, value in {"tp": 2, "kv_cache_dtype": "int8", "max_model_len": 20}.items():
        with pytest.raises(EngineError, match=f"{name} is not supported for Whisper"):
            check_model(make_config(model=tiny_whisper, **{name: value}), read_config(tiny_whisper))
    folder = shutil.copytree(tiny_whisper, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": 1}')
    with pytest.raises(EngineError, match=r"generation_config\.json.*decoder_start_token_id"):
        check_model(make_config(model=folder), read_config(folder))
