"""Swaps of sounds and vectors, on made-up people whose pitch, formants and bones are known."""

import json

import numpy as np
import pytest
import scipy.signal
import soundfile
import torch

from flowkit_examples import cnf_video
from flowkit_examples.cnf_video.codecs import vocoder, voice
from flowkit_examples.cnf_video.codecs.sounds import SoundCodec
from flowkit_examples.cnf_video.codecs.vectors import VectorCodec
from flowkit_examples.cnf_video.scoring.tables import score_tables
from flowkit_examples.errors import InputError
from tests.cnf_video.clips import command

BRIEF = {"hidden": 16, "static": 2, "steps": 4, "batch_size": 4}
VOWELS = np.array([(700, 1200, 2500), (300, 2200, 2900), (450, 850, 2400), (500, 1750, 2500)])


def speech(pitch, size=1.0, rate=16000, vowels=(0, 1, 2, 3), table=VOWELS):
    """Vowels of 0.3 s with pauses of 0.1 s: pulses through three resonances."""
    parts = []
    for formants in size * table[list(vowels)]:
        cycles = np.arange(int(0.3 * rate)) * pitch / rate
        x = np.cos(2 * np.pi * np.arange(1, 3900 // pitch)[:, None] * cycles).sum(0)
        for formant in formants:
            pole = np.exp((2j * np.pi * formant - 300) / rate)
            x = scipy.signal.lfilter([1], np.poly([pole, pole.conjugate()]).real, x)
        parts += [
            0.03 * x / x.std() * scipy.signal.windows.tukey(len(x), 0.2),
            np.zeros(rate // 10),
        ]
    return np.concatenate(parts).astype("f4"), rate


def vowel(samples, rate, index):
    return np.asarray(samples)[int((0.4 * index + 0.05) * rate) : int((0.4 * index + 0.25) * rate)]


def pitch_of(x, rate):
    x, rate = scipy.signal.resample_poly(x, 8, 1), 8 * rate
    alike = scipy.signal.correlate(x, x)[len(x) - 1 :]
    return rate / (rate // 400 + alike[rate // 400 : rate // 70].argmax())


def spectrum(x, rate):
    """Decibels in bands of 250 Hz up to 3.5 kHz, less their mean."""
    hertz, power = scipy.signal.periodogram(x.astype(float), rate, "hann")
    bands = 10 * np.log10(np.histogram(hertz, np.arange(0, 3501, 250), weights=power)[0])
    return bands - bands.mean()


@pytest.mark.parametrize(("pitch", "rate"), [(80, 8000), (210, 22050), (390, 16000)])
def test_the_analysis_finds_the_pitch_and_gives_the_vowels_back(pitch, rate):
    found = vocoder.analyse(*speech(pitch, rate=rate))
    assert found.pitch[5:25] == pytest.approx(pitch, rel=0.01) and not found.pitch[34:37].any()
    back = vocoder.synthesise(found, found.pitch, found.envelope, found.noise)
    assert vowel(back, rate, 0).std() == pytest.approx(
        vowel(found.samples, rate, 0).std(), rel=0.15
    )
    unvoiced = vocoder.synthesise(found, 0 * found.pitch, found.envelope, found.noise)
    assert unvoiced == pytest.approx(found.samples, abs=1e-5)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_a_swap_has_the_looks_pitch_and_formants_and_the_motions_words_and_rate(tmp_path, rate):
    motion = speech(110, rate=rate)
    out = cnf_video.swap(speech(200, 1.18, vowels=(3, 1, 0, 2)), motion, out=tmp_path / "a.wav")
    with soundfile.SoundFile(out) as file:
        assert (file.samplerate, file.frames) == (
            rate,
            len(motion[0]),
        ) and "Generated" in file.comment
        swap = file.read()
    assert swap.std() == pytest.approx(motion[0].std(), rel=0.25)
    assert_in_the_looks_voice(swap, motion)


def assert_in_the_looks_voice(swap, motion):
    ideal, rate = speech(200, 1.18, motion[1])
    wanted, own = (
        [spectrum(vowel(x, rate, i), rate) for i in range(4)] for x in (ideal, motion[0])
    )
    for index in range(4):
        assert pitch_of(vowel(swap, rate, index), rate) == pytest.approx(200, rel=0.03)
        got = spectrum(vowel(swap, rate, index), rate)
        assert np.linalg.norm(np.array(wanted + own) - got, axis=1).argmin() == index


def test_a_looks_level_and_silent_ends_do_not_change_its_voice():
    (look, rate), motion = speech(200, 1.18), speech(110)
    expected = cnf_video.swap((look, rate), motion)
    for same in look / np.abs(look).max(), np.pad(look, rate // 2):
        assert (cnf_video.swap((same, rate), motion) - expected).std() < 0.02 * expected.std()


def test_a_folder_gives_a_voice_from_all_of_its_files(tmp_path):
    for name, pitch in enumerate([120, 240, 240]):
        soundfile.write(tmp_path / f"{name}.flac", *speech(pitch, rate=8000 * (1 + name)))
    soundfile.write(tmp_path / "silent.wav", np.zeros(800), 8000)
    swap = cnf_video.swap(tmp_path, speech(150))
    assert pitch_of(vowel(swap, 16000, 0), 16000) == pytest.approx(240, rel=0.03)


def test_a_folder_of_motions_gives_a_folder_of_whole_results(tmp_path):
    (motions := tmp_path / "motions").mkdir()
    soundfile.write(tmp_path / "look.wav", *speech(220))
    for name, rate in ("a", 8000), ("b", 11025):
        soundfile.write(motions / f"{name}.flac", *speech(110, rate=rate))
    flags = "--static", tmp_path / "look.wav", "--dynamic", motions, "--out", tmp_path / "out"
    command("swap", *flags)
    for name in "ab":
        swap, rate = soundfile.read(tmp_path / "out" / f"{name}.wav")
        assert len(swap) == soundfile.info(motions / f"{name}.flac").frames
        assert pitch_of(vowel(swap, rate, 3), rate) == pytest.approx(220, rel=0.03)
    with pytest.raises(InputError, match="exists already"):
        cnf_video.swap(tmp_path / "look.wav", motions, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("motion", "message"),
    [
        ((np.zeros(4000), 8000), "expected speech in the motion"),
        ((np.ones(1), 8000), "expected speech in the motion"),
        (np.zeros(4000), r"\(samples, rate\)"),
        ((np.zeros((4000, 2)), 8000), "average the channels"),
        ((np.full(9, np.nan), 8000), "NaN"),
    ],
)
def test_what_is_no_speech_is_refused(motion, message):
    with pytest.raises(InputError, match=message):
        cnf_video.swap(speech(120, vowels=[0]), motion)


def test_a_run_of_speech_has_players_and_swaps_new_voices_at_any_rate(tmp_path):
    (data := tmp_path / "data").mkdir()
    for n in range(4):
        soundfile.write(data / f"{n}.wav", *speech(100 + 25 * n, 1 + n / 30, 11025))
    model = cnf_video.train(data, tmp_path / "run", **BRIEF)
    assert (tmp_path / "run" / "report.html").read_text().count("<audio controls") == 6
    assert soundfile.info(tmp_path / "run" / "swap-1.wav").duration == pytest.approx(1.6, abs=0.02)
    for rate in 8000, 16000:
        pair = speech(200, 1.18, vowels=(3, 1, 0, 2)), speech(110, rate=rate)
        swap = cnf_video.swap(*pair, model=model)
        assert (swap - cnf_video.swap(*pair)).std() > 0.05 * swap.std()
        assert_in_the_looks_voice(swap, pair[1])


def test_learned_sounds_give_a_vowel_the_looks_accent_and_know_which_words_are_strange():
    def heard(*args, **how):
        return voice.voice_of(vocoder.analyse(*speech(*args, **how)))

    codec, others = SoundCodec(40), [heard(100 + 12 * n, 0.95 + n / 40) for n in range(8)]
    codec.learn(others, torch.Generator().manual_seed(0))
    accent = VOWELS.copy()
    accent[1, 2] = 3400
    look, motion = heard(130, table=accent), vocoder.analyse(*speech(130))
    wanted = spectrum(vowel(*speech(130, table=accent), 1), 16000)
    untrained, trained = (
        np.linalg.norm(spectrum(vowel(swap, 16000, 1), 16000) - wanted)
        for swap in (voice.swap_voice(look, motion, said) for said in (None, codec.said))
    )
    assert trained < untrained
    known, strange = (codec.said(v, 5)[1] for v in (look, heard(130, table=VOWELS * 1.5)))
    assert known < strange


def arm(bones, seed, frames=60):
    """A chain of joints ``(T, joints, 2)``, each of which swings."""
    random = np.random.default_rng(seed)
    phases = np.arange(frames)[:, None] * random.uniform(0.2, 0.5, len(bones))
    angles = np.sin(phases + random.uniform(0, 6, len(bones))).cumsum(1) * 1.3
    steps = np.array(bones)[:, None] * np.stack([np.cos(angles), np.sin(angles)], 2)
    return np.pad(steps.cumsum(1), [(0, 0), (1, 0), (0, 0)]).astype("f4")


def test_points_take_the_looks_bones_and_keep_their_angles(tmp_path):
    np.save(tmp_path / "look.npy", arm([1.2, 0.8, 1.1], 0))
    np.save(tmp_path / "motion.npy", motion := arm([1.0, 1.0, 1.0], 1, 45))
    out = cnf_video.swap(tmp_path / "look.npy", tmp_path / "motion.npy", out=tmp_path / "swap.npy")
    bones = np.diff(np.load(out), axis=1)
    lengths = np.linalg.norm(bones, axis=2)
    assert lengths.mean(0) == pytest.approx([1.2, 0.8, 1.1], abs=0.05)
    assert ((bones * np.diff(motion, axis=1)).sum(2) / lengths).mean() > np.cos(np.radians(5))


def test_other_vectors_take_the_looks_statistics_in_any_units_and_a_table_its_times(tmp_path):
    random = np.random.default_rng(0)
    look = random.normal(size=(300, 2)) @ [[2, 1e4], [0, 1e4]] + [5, 0]
    motion = random.normal(size=(80, 2)) * [1, 1e4]
    for name, x in ("look", look), ("motion", motion):
        table = np.c_[np.arange(len(x)) / 2, x]
        np.savetxt(tmp_path / f"{name}.csv", table, "%.4f", ",", header="time,a,b", comments="")
    out = cnf_video.swap(tmp_path / "look.csv", tmp_path / "motion.csv", out=tmp_path / "swap.csv")
    times, *swap = np.loadtxt(out, delimiter=",", skiprows=1).T
    assert times.tolist() == (np.arange(80) / 2).tolist()
    assert np.mean(swap, 1) == pytest.approx(look.mean(0), rel=1e-3)
    assert np.cov(swap, bias=True) == pytest.approx(np.cov(look.T, bias=True), rel=0.01)
    assert np.corrcoef(swap[0], motion[:, 0])[0, 1] > 0.8
    with pytest.raises(InputError, match=r"as many numbers in a time step .* got \[2, 4\]"):
        cnf_video.swap(np.ones((5, 4)), motion)


def test_a_run_of_points_takes_their_shape_animates_them_and_gives_new_bones(tmp_path):
    arms = np.stack([arm([1, 1 + n / 40, 1], n, 15) for n in range(12)])
    model = cnf_video.train(arms, tmp_path / "run", layout="NTDD", **BRIEF)
    x = torch.from_numpy(arms[:1])
    assert torch.equal(model.encode(x)[1], model.encode(x.flatten(2))[1])
    assert (tmp_path / "run" / "points.gif").is_file()
    swap = cnf_video.swap(arm([2.0, 0.5, 1.0], 20), arms[0], model=model)
    assert swap.diff(dim=1).norm(dim=2).mean(0).tolist() == pytest.approx([2, 0.5, 1], abs=0.05)


def test_a_taller_person_takes_longer_steps():
    walk = np.linspace(0, 3, 45, dtype="f4")[:, None, None] * np.array([1, 0], "f4")
    motion = arm([1.0, 1.0, 1.0], 1, 45) + walk
    swap = cnf_video.swap(arm([1.5, 1.5, 1.5], 0), motion).numpy()
    ways = [x[-1].mean(0) - x[0].mean(0) for x in (swap, motion)]
    assert ways[0] == pytest.approx(1.5 * ways[1], rel=0.05)


@pytest.mark.parametrize("width, same_action", [(20, False), (20, True), (1, True)])
def test_a_swap_of_vectors_is_finished_with_the_looks_build_and_not_its_action(width, same_action):
    build, first, second = torch.randn(3, width) * torch.tensor([[0.3], [2], [2]])
    away_from_rest = torch.linspace(-2, 5, 40)[:, None].sin().clamp(min=0)
    motion = away_from_rest * first
    look = build + away_from_rest * (first if same_action else second)
    codec, truth = VectorCodec(width), build + motion
    codec.initialize(torch.cat([look, motion]))
    finished = codec.finish([look], motion, motion, 0)
    assert (finished - truth).norm() < 0.3 * (motion - truth).norm()
    nearly = motion + 0.9 * build
    assert torch.equal(codec.finish([look], motion, nearly, 0), nearly)


def test_the_summary_warns_of_swaps_that_do_nothing(tmp_path):
    torch.manual_seed(0)
    people = torch.randn(30, 20, 4) + 3 * torch.randn(30, 1, 4)
    headings = {}
    for preset in "recordings", "paper":  # After one step, the paper's flow all but ignores f.
        cnf_video.train(people, tmp_path / preset, preset=preset, **BRIEF | {"steps": 1})
        scores = json.loads((tmp_path / preset / "metrics.json").read_text())
        headings[preset] = "".join(heading for heading, _, _ in score_tables(scores))
    assert "Warning" in headings["paper"] and "Warning" not in headings["recordings"]
    assert "do not move towards their look" in (tmp_path / "paper" / "report.html").read_text()
