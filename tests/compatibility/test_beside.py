"""Models that cannot be split are served beside one that is."""

import pytest

from tests.support.encoders import make_encoder, save_encoder
from tests.support.http import client, serve_here
from tests.support.whisper import encoded, melody, save_tiny_whisper


@pytest.mark.full
@pytest.mark.usefixtures("ranks")
def test_an_encoder_and_whisper_answer_alike_beside_a_split_model(tiny, tmp_path):
    encoder = save_encoder(make_encoder("bert"), tmp_path / "encoder")
    extras, answers = [f"e={encoder}", f"w={save_tiny_whisper(tmp_path / 'whisper')}"], []
    for split in ({}, {"tp": 2, "pp": 2}):
        with serve_here(tiny, extra_models=extras, **split) as server, client(server) as api:
            clip = "clip.wav", encoded(melody(1))
            vector = api.embeddings.create(model="e", input="Hello").data[0].embedding
            heard = api.audio.transcriptions.create(model="w", file=clip).text
            reply = api.completions.create(model="m", prompt="Hi", max_tokens=4, temperature=0)
            assert ("4 ranks" in server.log) == bool(split)
        answers.append((vector, heard, reply.choices[0].text))
    assert answers[0] == answers[1]
