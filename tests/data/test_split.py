import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowkit_examples.data.split import Split, by_name, by_position, by_table

NAMES = [f"{i}.mp4" for i in range(2000)]


@given(st.lists(st.integers(0, 20).map(str), min_size=1, max_size=60), st.integers())
def test_each_item_is_on_exactly_one_side(sources, seed):
    for split in by_name(sources, seed), by_position(sources, validation=0.1):
        train, validation, test = (side.tolist() for side in split)
        assert train and test
        assert sorted(train + validation + test * split.held_out) == list(range(len(sources)))
        if len(set(sources)) >= 10 and split.held_out:
            assert not {sources[i] for i in train + validation} & {sources[i] for i in test}


def test_a_side_depends_on_the_name_and_the_seed_alone():
    many = by_name(NAMES, 0).names(NAMES)
    assert [len(side) / 2000 for side in many.values()] == pytest.approx(
        [0.72, 0.08, 0.2], abs=0.02
    )
    some = NAMES[500:100:-7]
    for side, names in by_name(some, 0).names(some).items():
        assert set(names) == set(many[side]) & set(some)
    assert by_name(NAMES, 1).names(NAMES) != many


def test_a_few_sources_give_up_their_ends():
    split = by_name([*"a" * 10, *"bb", *"c", *"ddddd"], 0)
    assert (split.validation.tolist(), split.test.tolist()) == ([7, 16], [8, 9, 11, 17])


@pytest.mark.parametrize("count", [1, 4])
def test_too_little_data_is_all_trained_on_with_a_warning(caplog, count):
    split = by_name(NAMES[:count], 0)
    assert split.train.tolist() == split.test.tolist() == list(range(count))
    assert "training data" in caplog.text


def test_format_1_drew_these():
    assert by_position(NAMES[:12]).test.tolist() == [2, 9]


def test_a_table_without_validation_items_gets_some_from_its_training_items():
    split = by_table(["test"] * 100 + [" TRAIN"] * 100, NAMES[:200], 0)
    assert split.test.tolist() == list(range(100))
    assert 3 < len(split.validation) < 20 and split.validation.min() >= 100


def test_a_stored_split_leaves_new_items_out():
    split = Split.among("xcab", {"train": "ab", "validation": "", "test": "cd"})
    assert [side.tolist() for side in split] == [[2, 3], [], [1]]
