"""Seconds of speech transcribed in a second, against transformers in float32.

It needs espeak-ng. Both sides are greedy, and decode the files and detect the language within
their time. transformers runs in this process. kvtier is a server, asked over HTTP.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import requests

from benchmarks.comparison import Row, alternate, compare, show
from benchmarks.speech import SENTENCES, Transformers, speak
from engine.multimodal.audio.decoding import decode_audio
from engine.protocol.speech import SAMPLE_RATE
from tests.support.server import Server

_WORKLOADS = {
    "single": "clips of 15 s, one at a time",
    "batch": "clips of 15 s, all at once",
    "long": "one clip of 100 s",
}


def batches_of(workload: str, clips: int) -> list[list[bytes]]:
    if workload == "long":
        return [[speak(" ".join(SENTENCES * 2))]]
    texts = (" ".join((SENTENCES * 2)[at % len(SENTENCES) :][:3]) for at in range(clips))
    files = [speak(text) for text in texts]
    return [files] if workload == "batch" else [[file] for file in files]


def over_http(server: Server, files: list[bytes], language: str | None) -> list[str]:
    def ask(file: bytes) -> str:
        url = f"{server.url}/v1/audio/transcriptions"
        reply = requests.post(url, {"language": language}, files={"file": file}, timeout=3600)
        reply.raise_for_status()
        return str(reply.json()["text"])

    with ThreadPoolExecutor(len(files)) as threads:
        return list(threads.map(ask, files))


def run(workload: str, server: Server, peer: Transformers, options: argparse.Namespace) -> Row:
    batches, language = batches_of(workload, options.clips), options.language
    seconds = sum(len(decode_audio(file)) for files in batches for file in files) / SAMPLE_RATE
    texts: dict[str, list[str]] = {}

    def transcribe(side: str, files: list[bytes]) -> Iterator[str]:
        if side == "kvtier":
            yield from over_http(server, files, language)
        else:
            yield from peer.texts(files, language=language)

    def measure(side: str) -> float:
        started = time.perf_counter()
        texts[side] = [text for files in batches for text in transcribe(side, files)]
        return seconds / (time.perf_counter() - started)

    # The pause lets each side's threads stop spinning.
    rates = alternate(measure, ["kvtier", "transformers"], options.rounds, lambda: time.sleep(0.3))
    same = statistics.fmean(ours == theirs for ours, theirs in zip(*texts.values(), strict=True))
    return compare(_WORKLOADS[workload], "s of speech/s", *rates) | {"same_text": same}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    parser.add_argument("--clips", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--language", help="give it, so that neither side detects it")
    parser.add_argument("--settings", type=json.loads, default={}, help="kvtier's, as JSON")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    peer = Transformers(options.model)
    with Server(options.model, **{"device": "cpu"} | options.settings) as server:
        show((run(workload, server, peer, options) for workload in options.workloads), options.json)


if __name__ == "__main__":
    main()
