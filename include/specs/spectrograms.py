"""Log-mel spectrograms: 125 frames, 10 ms apart, of 64 bands."""

import wave
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardmill import Chunk, ShardmillError

FRAMES, BANDS = 125, 64
TONE_RATE = 16_000


def generate(chunk: Chunk) -> Iterator[dict[str, Any]]:
    for source, samples, rate in recordings(chunk) if chunk.params["wav_folder"] else tones(chunk):
        features = log_mel(samples, rate)
        yield {"features": features, "source": [source] * len(features)}


def recordings(chunk: Chunk) -> Iterator[tuple[str, NDArray[Any], int]]:
    """For a folder that is complete. One in which files may still arrive needs items, as in recordings.yaml."""
    folder = Path(str(chunk.params["wav_folder"]).replace("{partition}", chunk.partition))
    if not (files := sorted(file for file in folder.rglob("[!.]*") if file.suffix.lower() == ".wav")):
        raise ShardmillError(f"{folder} holds no WAV files.")
    for file in files[chunk.index :: chunk.params["chunks"]]:
        yield file.relative_to(folder).as_posix(), *read_wav(file)


def read_wav(file: Path) -> tuple[NDArray[Any], int]:
    with file.open("rb") as stream:
        return samples_of(stream, str(file))


def samples_of(stream: BinaryIO, name: str) -> tuple[NDArray[Any], int]:
    try:
        with wave.open(stream) as sound:
            if sound.getsampwidth() != 2:
                raise wave.Error(f"it has {8 * sound.getsampwidth()} bits a sample")
            samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2").reshape(-1, sound.getnchannels())
            return samples.mean(axis=1) / 32768, sound.getframerate()
    except (wave.Error, EOFError) as error:
        raise ShardmillError(f"{name} is not 16-bit PCM ({error}). Convert it first.") from None


def tones(chunk: Chunk) -> Iterator[tuple[str, NDArray[Any], int]]:
    random, time = np.random.default_rng(chunk.seed), np.arange(int(1.28 * TONE_RATE)) / TONE_RATE
    for _ in range(chunk.params["tones"]):
        pitch = random.uniform(80, 800)
        samples = sum(random.uniform(0, 0.3) * np.sin(2 * np.pi * pitch * overtone * time) for overtone in (1, 2, 3))
        yield f"synthesized tone, {pitch:.0f} Hz", samples + random.normal(0, 0.01, len(time)), TONE_RATE


def log_mel(samples: NDArray[Any], rate: int) -> NDArray[np.float32]:
    """One row for each whole 1.25 s."""
    width = rate // 40
    if len(samples) < width:
        return np.zeros((0, FRAMES, BANDS), np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(samples, width)[:: rate // 100]
    frames = frames[: len(frames) // FRAMES * FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(width), 2 * width)) ** 2
    features: NDArray[np.float32] = np.log(power @ mel_filters(rate, 2 * width) + 1e-10).astype(np.float32)
    return features.reshape(-1, FRAMES, BANDS)


@cache
def mel_filters(rate: int, points: int) -> NDArray[Any]:
    edges = 700 * np.expm1(np.linspace(0, np.log1p(rate / 2 / 700), BANDS + 2))
    hertz = np.fft.rfftfreq(points, 1 / rate)
    return np.stack([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)], axis=1)
