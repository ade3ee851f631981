"""Swaps between voices that tuning never heard, for docs/voices.md.

Run ``python -m benchmarks.voices [ravdess] [digits] [minute]`` with ``FLOWKIT_DATA`` set.
"""

import functools
import itertools
import os
import sys
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import torch
from scipy import signal

from benchmarks import pages
from flowkit.flows import OwnStatistics
from flowkit_examples import cnf_video, files
from flowkit_examples.cnf_video.codecs import vocoder, voice

RUNS = Path("runs", "voices")
DATA = Path(os.environ.get("FLOWKIT_DATA", ""))
SENTENCES = {"kids": "Kids are talking by the door", "dogs": "Dogs are sitting by the door"}

People = dict[str, list[Path]]


class Trial(NamedTuple):
    look: list[Path]
    motion: Path
    who: str
    whose_words: str


def trials(people: People, each: int, differ: Callable[[Path, Path], bool]) -> list[Trial]:
    """For every two people: a recording of one, and 8 to 10 seconds of the other."""
    random, found = np.random.default_rng(0), []
    for who, other in list(itertools.permutations(people, 2)) * each:
        motion, look, seconds = people[other][random.integers(len(people[other]))], [], 0.0
        for path in map(people[who].__getitem__, random.permutation(len(people[who]))):
            length = soundfile.info(path).duration
            if differ(path, motion) and seconds < 8 and seconds + length <= 10:
                look, seconds = [*look, path], seconds + length
        found.append(Trial(look, motion, who, other))
    return found


def mean_spectra(look: list[Path], motion: Path, out: Path) -> None:
    """The naive swap: filter the motion so that its mean log spectrum is the look's."""
    own, rate = soundfile.read(motion)
    transform = signal.ShortTimeFFT.from_window("hann", rate, rate // 32, rate // 64)
    spectra = [
        transform.stft(x) for x in (np.concatenate([soundfile.read(p)[0] for p in look]), own)
    ]
    theirs, mine = (np.log(np.abs(x) + 1e-6).mean(1, keepdims=True) for x in spectra)
    swapped = transform.istft(spectra[1] * np.exp(theirs - mine), k1=len(own))
    soundfile.write(out, swapped * own.std() / swapped.std(), rate)


def in_a_room(path: Path) -> Path:
    """A copy with pauses as long as the speech, and pink noise 20 dB under it."""
    speech, rate = soundfile.read(path)
    padded = np.pad(speech, len(speech) // 2)
    white = np.random.default_rng(files.checksum(path.name.encode())).normal(size=len(padded))
    slope = np.maximum(np.fft.rfftfreq(len(white), 1 / rate), 50) ** -0.5
    noise = np.fft.irfft(np.fft.rfft(white) * slope, len(white))
    (out := RUNS / "room" / f"{path.stem}.wav").parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(out, padded + 0.1 * speech.std() * noise / noise.std(), rate, "FLOAT")
    return out


def written(name: str, swap: Any, cases: list[Trial], change: Callable = Path) -> list[Path]:
    (folder := RUNS / name).mkdir(parents=True, exist_ok=True)
    for index, case in enumerate(cases):
        swap([*map(change, case.look)], change(case.motion), folder / f"{index}.wav")
    return [folder / f"{index}.wav" for index in range(len(cases))]


def flowkit(look: list[Path], motion: Path, out: Path, model: Any = None) -> None:
    cnf_video.swap(look, motion, model=model, out=out, overwrite=True)


def ways(name: str, others: list[Path]) -> dict[str, Any]:
    """The swaps to compare. A swap uses no part that takes steps, so the run takes few."""
    if not ((run := RUNS / f"{name}-run") / "metrics.json").exists():
        cnf_video.train(others, run, resume=run.exists(), steps=2)
    trained = functools.partial(flowkit, model=cnf_video.load(run))
    naive = {"real speech": None, "exchanging mean spectra": mean_spectra}
    return naive | {"no training": flowkit, "trained": trained}


def voices(paths: list[Path], cases: list[Trial], people: People) -> dict[str, float]:
    """Whose voice each file has, by the mean embedding of each person's other recordings."""
    from benchmarks.voice_judges import embedding

    named = []
    for path, case in zip(paths, cases, strict=True):
        used = {*case.look, case.motion}
        means = [
            np.mean([embedding(p) for p in own if p not in used], 0) for own in people.values()
        ]
        named.append([*people][np.argmax([embedding(path) @ m / np.linalg.norm(m) for m in means])])
    return {
        side: float(np.mean([n == getattr(c, field) for n, c in zip(named, cases, strict=True)]))
        for side, field in [("look", "who"), ("motion", "whose_words")]
    }


def equal_error_rate(codes: np.ndarray, who: list[str]) -> float:
    """Of telling by their standardised codes' cosine whether two recordings have one speaker."""
    from sklearn.metrics import roc_curve

    unit = torch.nn.functional.normalize(
        torch.tensor((codes - codes.mean(0)) / codes.std(0))
    ).numpy()
    pairs = np.triu_indices(len(who), 1)
    same = np.array(who)[:, None] == np.array(who)
    false, true, _ = roc_curve(same[pairs], (unit @ unit.T)[pairs])
    return float(false[np.abs(false + true - 1).argmin()])


def code_errors(people: People) -> dict[str, float]:
    """f is a recording's mean cepstrum, and λ its whitened speech, as a mean and a deviation."""
    rows, layer = [], OwnStatistics(voice.CEPSTRA)
    for path in itertools.chain(*people.values()):
        heard = voice.voice_of(vocoder.analyse(*soundfile.read(path, dtype="float32")))
        own = voice.statistics(heard)
        white = layer(torch.tensor(heard.cepstra()[heard.level > 0])[None], own)[0][0]
        rows.append([own[0, : voice.CEPSTRA], torch.cat([white.mean(0), white.std(0)])])
    who = [name for name, own in people.items() for _ in own]
    rates = [equal_error_rate(torch.stack(codes).numpy(), who) for codes in zip(*rows, strict=True)]
    return {"f": rates[0], "λ": rates[1]}


def _actors(numbers: range = range(17, 25)) -> People:
    return {f"{n:02}": sorted(DATA.glob(f"ravdess/actor{n:02}_*.flac")) for n in numbers}


def _ravdess_ways() -> dict[str, Any]:
    return ways("ravdess", [*itertools.chain(*_actors(range(1, 17)).values())])


def _sentence(path: Path) -> str:
    return SENTENCES[path.stem.split("_")[3]]


def ravdess() -> None:
    from benchmarks import voice_judges as judges

    new = _actors()
    cases = trials(new, 2, lambda a, b: _sentence(a) != _sentence(b))
    wanted, rows = [judges.pitch(case.look) for case in cases], {}
    for name, swap in _ravdess_ways().items():
        paths = written(name, swap, cases) if swap else [case.motion for case in cases]
        sounds, said = [*map(judges.samples, paths)], [_sentence(case.motion) for case in cases]
        off = np.abs(np.subtract([judges.pitch([path]) for path in paths], wanted))
        row = voices(paths, cases, new) | {"words": judges.words(sounds, said)}
        rows[name] = row | {"pitch": float(np.median(off))}
        if "train" in name:
            noisy = written(f"{name}, in a room", swap, cases, in_a_room)
            rows[name]["room"] = voices(noisy, cases, new)["look"]
        print(name, rows[name], flush=True)
    pages.store("voices/ravdess", {"swaps": len(cases)}, {"swaps": rows, "codes": code_errors(new)})


def digits() -> None:
    from benchmarks import voice_judges as judges

    people: People = {}
    with zipfile.ZipFile(DATA / "fsdd" / "recordings.zip") as archive:
        for name in sorted(n for n in archive.namelist() if n.endswith(".wav")):
            _, who, take = Path(name).stem.split("_")
            if int(take) < 5:
                people.setdefault(who, []).append(Path(archive.extract(name, RUNS)))
    new = {who: people[who] for who in ("theo", "yweweler")}
    cases = trials(new, 40, Path.__ne__)
    known, rows = {who: own[::2] for who, own in people.items()}, {}
    others = [path for who, own in people.items() if who not in new for path in own]
    for name, swap in ways("digits", others).items():
        paths = written(f"digits, {name}", swap, cases) if swap else [case.motion for case in cases]
        right = judges.digits([*map(judges.samples, paths)]) == [
            int(c.motion.name[0]) for c in cases
        ]
        rows[name] = voices(paths, cases, known) | {"words": float(right.mean())}
        print(name, rows[name], flush=True)
    pages.store("voices/digits", {"swaps": len(cases)}, rows)


def minute() -> None:
    """Time a minute at 44.1 kHz, and hear its sentences again."""
    from benchmarks import voice_judges as judges

    actors, (source, out) = _actors(), (RUNS / "minute.wav", RUNS / "minute-swap.wav")
    parts = [signal.resample_poly(soundfile.read(path)[0], 441, 160) for path in actors["17"]]
    RUNS.mkdir(parents=True, exist_ok=True)
    soundfile.write(source, np.concatenate(parts), 44100)
    swap = _ravdess_ways()["trained"]
    began = time.perf_counter()
    swap(actors["18"][::7], source, out)
    spent = time.perf_counter() - began
    ends = np.cumsum([*map(len, parts)]) * judges.RATE // 44100
    said, row = [*map(_sentence, actors["17"])], {"seconds of speech": ends[-1] / judges.RATE}
    row["seconds to swap"] = spent
    for name, path in ("words in the source", source), ("in the swap", out):
        row[name] = 100 * judges.words(np.split(judges.samples(path), ends[:-1]), said)
    pages.store("voices/minute", {"threads": torch.get_num_threads()}, row)


def tables() -> pages.Tables:
    def table(rows: dict[str, dict[str, float]], columns: dict[str, str]) -> str:
        def cell(row: dict[str, float], key: str) -> str:
            return f"{row[key] * (1 if key == 'pitch' else 100):.1f}" if key in row else ""

        cells = [[name, *(cell(row, key) for key in columns)] for name, row in rows.items()]
        return pages.markdown(["", *columns.values()], cells)

    sides = {"look": "the look's voice", "motion": "the motion's"}
    further = {
        "words": "words",
        "pitch": "semitones from the look",
        "room": "the look's, in a room",
    }
    found, long = pages.stored("voices/ravdess"), pages.stored("voices/minute")
    return {
        ("voices.md", "minute"): pages.markdown([*long], [[f"{x:.1f}" for x in long.values()]]),
        ("voices.md", "ravdess"): table(found["swaps"], sides | further),
        ("voices.md", "codes"): table(
            {"equal error rate": found["codes"]}, {"f": "from f", "λ": "from λ"}
        ),
        ("voices.md", "digits"): table(pages.stored("voices/digits"), sides | {"words": "digit"}),
    }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ravdess, digits, minute)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    pages.publish_all(tables())
