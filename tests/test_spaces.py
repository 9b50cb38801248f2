"""The codec: any fixed-size space to flat rows and back."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from lightmeta import ConfigError, Spec
from lightmeta.envs.adapters.fields import action_codec, centred, observation_fields, spec_of_spaces
from lightmeta.masks import encode_mask

BIT = spaces.Discrete(2)
TYPES = ["float16", "float32", "float64", "bool", "uint8", "int8", "uint16", "int32", "int64"]


def random_space(rng, depth=3):
    shape = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
    match rng.integers(6 if depth else 4):
        case 0:
            return spaces.Discrete(rng.integers(1, 6), start=rng.integers(-9, 9))
        case 1:
            sizes = rng.integers(1, 5, shape or 1)
            return spaces.MultiDiscrete(sizes, start=rng.integers(-9, 9, sizes.shape))
        case 2:
            return spaces.MultiBinary(shape or 1)
        case 3:
            dtype = np.dtype(rng.choice(TYPES))
            if dtype.kind == "b":
                return spaces.Box(0, 1, shape, dtype)
            low = rng.uniform(0 if dtype.kind == "u" else -60, 60, shape)
            high = low + rng.choice([0, 3, 60]) * rng.uniform(size=shape)
            return spaces.Box(np.asarray(low).astype(dtype), np.asarray(high).astype(dtype), shape, dtype)
    parts = [random_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
    keys = [("z", "a", "m"), ("a.b", "a", "0"), (2, 0, 1)][rng.integers(3)]
    return spaces.Tuple(parts) if rng.random() < 0.5 else spaces.Dict(list(zip(keys, parts, strict=False)))


def random_spaces(count=120):
    for seed in range(count):
        space = random_space(np.random.default_rng(seed))
        space.seed(seed)
        yield space


def stored(spec):
    return Spec.from_dict(json.loads(json.dumps(spec.to_dict())))


def test_any_row_decodes_to_a_member_of_the_space():
    rng = np.random.default_rng(0)
    for space in random_spaces():
        for codec in (stored(spec_of_spaces(BIT, space)).actions, action_codec(space)):
            rows = np.float32(
                [*rng.normal(size=(4, codec.size)), *np.outer([-9, -1, 1, 9], [1] * codec.size)]
            )
            actions = codec.decode_each(rows)
            assert all(space.contains(action) for action in actions), space
            batch = list(iterate(batch_space(space, len(rows)), codec.decode(rows)))
            for field, in_torch in zip(codec.fields, codec.split(torch.from_numpy(rows)), strict=True):
                ours = np.array([codec.pick(action, field) for action in actions])
                assert np.array_equal(ours, [codec.pick(action, field) for action in batch])
                assert np.array_equal(ours, in_torch.numpy()) and ours.dtype == in_torch.numpy().dtype


def test_encoding_round_trips():
    for space in random_spaces():
        spec, values = stored(spec_of_spaces(space, space)), [space.sample() for _ in range(5)]
        for codec in (spec.observations, spec.actions):
            rows = codec.encode_each(values)
            assert rows.shape == (5, codec.size) and rows.dtype == np.float32
            for field, decoded in zip(codec.fields, codec.split(rows), strict=True):
                expected = np.array([codec.pick(value, field) for value in values])
                exact = expected.dtype.kind != "f"
                np.testing.assert_allclose(decoded * 1.0, expected * 1.0, atol=0 if exact else 1e-4)
            tensors = [torch.from_numpy(np.array([codec.pick(v, f) for v in values])) for f in codec.fields]
            assert np.array_equal(codec.join(tensors), rows)


def test_categories_are_one_hot_and_an_action_ends_with_them():
    space = spaces.Tuple(
        [spaces.MultiDiscrete([2, 3], start=[5, -1]), spaces.MultiBinary(1), spaces.Box(0, 4, (1,))]
    )
    spec, value = spec_of_spaces(space, space), (np.array([6, -1]), np.array([1]), np.array([3.0]))
    assert spec.observations.encode_each([value]).tolist() == [[0, 1, 1, 0, 0, 1, 3]]
    assert spec.actions.encode_each([value]).tolist() == [[0.5, 0, 1, 1, 0, 0, 0, 1]]
    assert (spec.actions.numbers, spec.actions.groups, spec.discrete, spec.continuous) == (
        1,
        (2, 3, 2),
        False,
        False,
    )


def test_whole_numbers_get_equal_shares_of_an_action():
    codec = action_codec(spaces.Box(0, 19, (1,), np.int64))
    rows = np.linspace(-1, 1, 201, dtype=np.float32)[:-1, None] + 0.005
    assert np.bincount(codec.decode(rows)[:, 0]).tolist() == [10] * 20


@pytest.mark.parametrize(
    ("high", "shape", "dtype", "kind"),
    [
        (255, (32, 32, 3), np.uint8, "image"),
        (255, (4, 84, 84), np.uint8, "image"),
        (1, (19, 19), np.uint8, "vector"),
        (255, (7, 7, 3), np.uint8, "vector"),
        (255, (4, 128), np.uint8, "vector"),
        (255, (128,), np.uint8, "vector"),
        (255, (32, 32, 3), np.int32, "vector"),
    ],
)
def test_only_bounds_and_shape_make_an_image(high, shape, dtype, kind):
    assert observation_fields(spaces.Box(0, high, shape, dtype))[0].kind == kind


NESTED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(0, 9, (2, 2)), spaces.MultiDiscrete([2, 3])]), goal=spaces.Box(0, 9, (2,))
)
VALUE = {"arm": (np.array([[1, 2], [3, 4]]), np.array([0, 2])), "goal": np.array([5, 6])}


@pytest.mark.parametrize(
    ("hide", "seen"),
    [
        (["arm"], [5, 6]),
        (["arm.1", "goal[-1]"], [1, 2, 3, 4, 5]),
        (["arm.0.1", "arm.1.0", "goal"], [1, 2, 0, 0, 1]),
        (["arm[0][1][0]", "arm.1", "goal.0", "goal.1"], [1, 2, 4]),
    ],
)
def test_hidden_entries_are_left_out(hide, seen):
    assert stored(spec_of_spaces(NESTED, BIT, hide)).observations.encode_each([VALUE]).tolist() == [seen]


@pytest.mark.parametrize(
    ("observations", "actions", "hide", "message"),
    [
        (
            spaces.Dict(a=BIT, b=spaces.Dict(c=spaces.Text(3))),
            BIT,
            [],
            r"Text.*\['b'\]\['c'\].*hide: \[b.c\].*wrappers",
        ),
        (spaces.Tuple([BIT, spaces.Sequence(BIT)]), BIT, [], r"Sequence.*observation\[1\].*hide: \[1\]"),
        (spaces.Graph(spaces.Box(0, 1, (1,)), None), BIT, [], "Graph.*data.wrappers"),
        (BIT, spaces.Dict(say=spaces.Text(3)), [], r"Text.*action\['say'\].*data.wrappers"),
        (BIT, spaces.Dict(push=spaces.Box(0, np.inf, (1,))), [], r"action\['push'\] that is unbounded"),
        (spaces.Discrete(10**9), BIT, [], "1,000,000,000 numbers"),
        (NESTED, BIT, ["gaol"], "hide names gaol, but the observation holds arm.0"),
        (spaces.Box(0, 1, (2,)), BIT, [2], "hide names 2"),
        (spaces.Box(0, 1, (2,)), BIT, [0, -1], "hide leaves nothing"),
    ],
)
def test_what_has_no_fixed_size_is_refused_by_name(observations, actions, hide, message):
    with pytest.raises(ConfigError, match=message):
        spec_of_spaces(observations, actions, hide)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (VALUE | {"arm": (VALUE["arm"][0], np.array([0, 3]))}, r"\['arm'\]\[1\]\[1\] is 3, .* from 0 to 2"),
        (VALUE | {"arm": (VALUE["arm"][0], np.array([0.5, 0]))}, r"\['arm'\]\[1\]\[0\] is 0.5"),
        (VALUE | {"goal": np.zeros(3)}, r"\['goal'\] must have shape \(2,\)"),
        ({"arm": VALUE["arm"]}, r"observation\['goal'\] is missing"),
    ],
)
def test_a_value_outside_its_space_is_named(value, message):
    with pytest.raises(ConfigError, match=message):
        spec_of_spaces(NESTED, BIT).observations.encode_each([VALUE, value])


def test_an_offset_beyond_float32_is_taken_off_first():
    samples = np.array([[1e10 + 1, 5, 1e10], [1e10 - 1, 6, 2e10]])
    (field,) = centred(observation_fields(spaces.Box(0, 1e11, (3,), np.float64)), [samples])
    assert field.flatten(samples).tolist() == [[0, 5, 1e10], [-2, 6, 2e10]]


@pytest.mark.parametrize(
    "mask",
    [
        [0, 1, 1, 0, 1],
        np.array([False, True, True, False, True]),
        {"dials": (np.int8([0, 1]), np.int8([1, 0, 1])), "push": None},
        {"dials": torch.tensor([0, 1, 1, 0, 1])},
    ],
)
def test_a_mask_is_flat_or_has_the_form_of_the_space(mask):
    codec = action_codec(spaces.Dict(dials=spaces.MultiDiscrete([2, 3]), push=spaces.Box(0, 1, (1,))))
    assert encode_mask(codec, mask, 1).tolist() == [[1, 0, 1, 1, 0, 1]]


@pytest.mark.parametrize("mask", [[1, 0, 2], [1, 0, 1], [1, 0, 0.5, 1, 1, 1]])
def test_a_mask_that_is_not_one_flag_for_each_value_is_refused(mask):
    with pytest.raises(ConfigError, match="a 0 or a 1 for each value of each choice, 6"):
        encode_mask(action_codec(spaces.MultiBinary(3)), mask, 1)


E = np.eye(3, dtype=np.int8)
PAIR = spaces.Tuple([spaces.Discrete(3)] * 2)


def objects(*items):
    return np.fromiter(items, object)


@pytest.mark.parametrize("space", [PAIR, spaces.MultiDiscrete([3, 3]), spaces.Dict(arm=PAIR)])
@pytest.mark.parametrize(
    "mask",
    [
        (E[[0, 1]], torch.tensor(E[[2, 2]])),
        [(E[0], E[2]), (E[1], E[2])],
        ((E[0], E[2]), (E[1], E[2])),
        objects((E[0], E[2]), (E[1], E[2])),
        (objects([1, 0, 0], [0, 1, 0]), objects([0, 0, 1], [0, 0, 1])),
    ],
)
def test_a_batch_of_masks_keeps_envs_and_parts_apart(space, mask):
    mask = {"arm": mask, "_arm": np.ones(2, bool)} if isinstance(space, spaces.Dict) else mask
    assert encode_mask(action_codec(space), mask, 2).tolist() == [[1, 0, 0, 0, 0, 1], [0, 1, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(4), np.eye(4)[[0, 3]].T, "first axis must be the 2 envs"),
        (spaces.Discrete(4), np.ones(8), "first axis must be the 2 envs"),
        (PAIR, [E[[0, 1]], E[[2, 2]]], "could be the envs or the parts"),
        (spaces.Dict(arm=PAIR), {"arm": np.ones((2, 3))}, "form of the space"),
        (spaces.MultiBinary(3), np.int8([[0, 1, 2]] * 2), "not Gymnasium's 0, 1 or 2"),
    ],
)
def test_a_batch_of_masks_that_could_be_misread_is_refused(space, mask, message):
    with pytest.raises(ConfigError, match=message):
        encode_mask(action_codec(space), mask, 2)
