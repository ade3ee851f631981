import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowkit_examples.data.split import split
from flowkit_examples.errors import InputError


@given(st.lists(st.integers(0, 20), min_size=5, max_size=60), st.integers())
def test_each_item_is_on_exactly_one_side(sources, seed):
    train, test = split(sources, seed=seed)
    assert train and test
    assert sorted(train + test) == list(range(len(sources)))
    if len(set(sources)) >= 10:
        assert not {sources[i] for i in train} & {sources[i] for i in test}


def test_the_seed_chooses_a_fifth_of_the_sources():
    sources = [i // 3 for i in range(150)]
    assert len(split(sources)[1]) == 30
    assert split(sources) == split(sources) != split(sources, seed=1)


def test_a_few_sources_give_up_their_ends():
    assert split([*"a" * 10, *"bb", *"c", *"ddddd"])[1] == [8, 9, 11, 17]


@pytest.mark.parametrize("count", [1, 4])
def test_too_little_data_is_all_trained_on_with_a_warning(caplog, count):
    assert split(range(count)) == (list(range(count)),) * 2
    assert "training data" in caplog.text


@pytest.mark.parametrize("fraction", [0, 1, float("nan")])
def test_a_bad_fraction(fraction):
    with pytest.raises(InputError, match="between 0 and 1"):
        split("abc", test_fraction=fraction)
