import io
import json
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close

from flowkit.spatial import CPAB, AffineExpm, CustomFamily, Diffeomorphism, Homography
from tests.spatial.families import USUAL, Stretch, draw

OWN = [f for f in USUAL if not isinstance(f, CustomFamily) and getattr(f, "backend", 0) != "torch"]


def through_torch(t):
    torch.save(t, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(t):
    return Diffeomorphism.from_state_dict(load(save(t.state_dict())))


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
@pytest.mark.parametrize("family", OWN, ids=repr)
def test_a_transform_comes_back_as_it_was(family, through):
    theta, points = draw(family, 0)
    t = family(theta.requires_grad_())
    for original in t, t.inv @ t[0] @ t[0]:
        loaded = through(original)
        assert type(loaded) is type(original)
        # matmul rounds differently for an operand that requires grad, as only the original may.
        got, expected = (x.detach().with_logdet(points) for x in (loaded, original))
        assert_close(got, expected, atol=0, rtol=0)


def test_a_chain_keeps_its_dtype():
    chain = [
        f(torch.rand(1, f.num_params).half() / 9) for f in (CPAB(), Homography(), AffineExpm())
    ]
    t, points = chain[0] @ (chain[1] @ chain[2]), torch.rand(5, 2).half()
    assert_close(through_safetensors(t)(points), t(points), atol=0, rtol=0)


def test_a_custom_family_has_no_state_but_still_pickles():
    t, points = Stretch(2, 2)(torch.ones(1, 2)) @ AffineExpm()(torch.ones(1, 6)), torch.rand(3, 2)
    assert_close(pickle.loads(pickle.dumps(t))(points), t(points))
    with pytest.raises(TypeError, match="save its theta"):
        t.state_dict()


def test_a_damaged_state_is_refused():
    state = CPAB()(torch.zeros(1, 50)).state_dict()
    structure = json.loads(bytes(state["structure"].tolist()))
    changes = {"_cells": [9, 9]}, {"_border": "open"}, {"_ndim": 3}, {"kind": "spline"}
    texts = [torch.tensor([*json.dumps(structure | x).encode()]) for x in changes]
    for damaged in (
        {},
        {"structure": state["structure"]},
        *(state | {"structure": x} for x in texts),
    ):
        with pytest.raises(ValueError, match=r"expected all that t\.state_dict\(\) gave"):
            Diffeomorphism.from_state_dict(damaged)
