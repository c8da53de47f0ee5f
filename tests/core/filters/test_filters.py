"""Built-in filters, against Gymnasium's own functions and plain arithmetic."""

import math
from itertools import pairwise

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from rlrec.base.errors import RlrecError, UsageError
from rlrec.base.tree import flatten, map_leaves
from rlrec.filters.chain import FilterChain, runs_user_code
from rlrec.values.batches import batch_of, row_of

ACTIONS = Box(np.float32([-2, 0.1]), np.float32([3, 0.7]))
VECTOR = Box(-5, 5, (3,), np.float32)


def image(*shape):
    return Box(0, 255, shape, np.uint8)


def nested():
    state = Dict([("position", VECTOR), ("mode", Discrete(3, start=-1))])
    pair = Tuple([MultiBinary(2), MultiDiscrete([2, 3], start=[1, -1])])
    return Dict([("state", state), ("pixels", image(10, 14, 3)), ("pair", pair), ("say", Text(4))])


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def apply(specs, space, batch):
    return FilterChain(specs, space, ACTIONS).start().observations(batch)


CHAINS = [
    ["resize:6x4"],
    ["grey", "resize:20x9", "stack:3"],
    ["stack:2", "channels-first", "grey:keep_axis=true", "resize:5"],
    ["stack:3", "stack:2,key=state", "cast:float16"],
    ["flatten"],
    ["flip", "stack:2", "flip:horizontal,key=pixels"],
    ["flatten:key=state", "keep:state,pair/1"],
    ["drop:say,state/mode", "cast:int16", "stack:1"],
    ["pick:pixels", "grey", "channels-first", "cast:float32", "resize:3x7"],
]


@pytest.mark.parametrize("specs", CHAINS, ids=" ".join)
def test_values_lie_in_the_mapped_space_and_settings_rebuild_the_chain(specs):
    chain = FilterChain(specs, nested(), ACTIONS)
    stored = chain.start().observations(batch_of(nested(), samples(nested(), 5)))
    for row in range(5):
        assert row_of(chain.observation_space, stored, row) in chain.observation_space
    again = FilterChain(chain.settings, nested(), ACTIONS)
    assert (again.settings, again.observation_space) == (chain.settings, chain.observation_space)


@settings(max_examples=60, deadline=None)
@given(st.sampled_from(CHAINS), st.sets(st.integers(1, 7)), st.sets(st.integers(0, 7), max_size=2))
def test_where_batches_are_cut_makes_no_difference(specs, cuts, wide_rows):
    space = nested()
    rows = samples(space, 8)
    for index in wide_rows:  # values that the space's dtype cannot hold widen their batch
        rows[index]["pixels"] = rows[index]["pixels"] / 3
        rows[index]["state"]["position"] = rows[index]["state"]["position"] / np.float64([3, 3, 3])
    chain = FilterChain(specs, space, ACTIONS)
    batch = batch_of(space, rows)
    whole = chain.start().observations(batch)
    np.testing.assert_equal(batch, batch_of(space, rows))

    episode, edges = chain.start(), [0, *sorted(cuts), 8]
    pieces = [episode.observations(batch_of(space, rows[a:b])) for a, b in pairwise(edges)]
    joined = map_leaves(lambda *parts: np.concatenate(parts), *pieces)
    np.testing.assert_equal(flatten(joined, ""), flatten(whole, ""))


@settings(max_examples=60, deadline=None)
@given(*[st.integers(1, 24)] * 4)
def test_resize_is_the_rounded_mean_of_the_area_covered(height, width, new_height, new_width):
    frames = np.array(samples(image(height, width, 3), 2))
    fine = frames.astype(int).repeat(new_height, 1).repeat(new_width, 2)
    means = fine.reshape(2, new_height, height, new_width, width, 3).mean(axis=(2, 4))
    resized = apply([f"resize:{new_width}x{new_height}"], image(height, width, 3), frames)
    assert resized.dtype == np.uint8
    np.testing.assert_array_equal(resized, np.floor(means + 0.5))


def test_resize_of_a_large_white_frame_does_not_overflow():
    white = np.full((1, 1999, 1997), 255, np.uint8)
    assert (apply(["resize:3"], image(1999, 1997), white) == 255).all()


def test_resize_keeps_an_infinite_depth_where_it_is():
    depth = np.ones((1, 5, 5), np.float32)
    depth[0, 4, 4] = np.inf
    resized = apply(["resize:3"], Box(0, np.inf, (5, 5)), depth)
    assert resized.ravel().tolist() == [1] * 8 + [np.inf]


@pytest.mark.parametrize(
    ("spec", "before", "after"),
    [
        ("resize:8x6", (20, 30), (6, 8)),
        ("resize:8x6", (4, 20, 30), (4, 6, 8)),
        ("resize:8x6", (2, 20, 30, 3), (2, 6, 8, 3)),
        ("resize:8x6", (2, 3, 20, 30), (2, 3, 6, 8)),
        ("grey", (3, 20, 30), (20, 30)),
        ("gray:keep_axis=true", (20, 30, 3), (20, 30, 1)),
        ("channels_first", (20, 30), (1, 20, 30)),
        ("channels-first", (2, 20, 30, 3), (2, 3, 20, 30)),
    ],
)
def test_image_layouts(spec, before, after):
    assert FilterChain([spec], image(*before), ACTIONS).observation_space == image(*after)
    assert apply([spec], image(*before), np.zeros((2, *before), np.uint8)).shape == (2, *after)


def test_channels_first_moves_each_channel_whole():
    frames = np.array(samples(image(5, 6, 3), 2))
    moved = apply(["channels-first"], image(5, 6, 3), frames)
    np.testing.assert_array_equal(moved, frames.transpose(0, 3, 1, 2))


def test_image_filters_leave_the_state_beside_rendered_frames_unless_named():
    space = Dict([("state", image(7, 7, 3)), ("pixels", image(20, 20, 3))])
    for spec, sides in {"resize:5": [7, 5], "resize:5,key=state": [5, 20]}.items():
        stored = FilterChain([spec], space, ACTIONS).observation_space
        assert [leaf.shape[0] for leaf in stored.spaces.values()] == sides


def test_flatten_equals_gymnasiums():
    space = nested()
    rows = samples(space, 6)
    assert FilterChain(["flatten"], space, ACTIONS).observation_space == spaces.flatten_space(space)
    flat = apply(["flatten"], space, batch_of(space, rows))
    expected = np.array([spaces.flatten(space, row) for row in rows])
    np.testing.assert_array_equal(flat, expected, strict=True)


def test_flatten_refuses_what_it_would_lose():
    with pytest.raises(RlrecError, match="-1 is not in Discrete"):
        apply(["flatten"], Discrete(3), np.array([0, -1]))
    space = Tuple([Box(0, 2**62, (1,), np.int64), VECTOR])
    with pytest.raises(RlrecError, match="large integers"):
        apply(["flatten"], space, (np.array([[2**53 + 1]]), np.zeros((1, 3), np.float32)))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", 256), ("uint8", -1), ("int32", np.nan), ("int64", 2.0**63), ("float16", 1e6)],
)
def test_cast_refuses_a_value_out_of_range(dtype, value):
    with pytest.raises(RlrecError, match=f"cast:{dtype}.*cannot hold"):
        apply([f"cast:{dtype}"], Box(-np.inf, np.inf, (1,), np.float64), np.array([[value]]))


def test_cast_maps_values_and_bounds():
    space = Box(-np.inf, 1e9, (3,), np.float64)
    assert FilterChain(["cast:int8"], space, ACTIONS).observation_space == Box(
        -128, 127, (3,), np.int8
    )
    cast = apply(["cast:int8"], space, np.array([[-128.9, 1.9, 127.0]]))
    np.testing.assert_array_equal(cast, np.int8([[-128, 1, 127]]), strict=True)


def test_keep_and_drop_leave_the_order_of_keys():
    for spec in ("keep:pixels,state/mode", "drop:pair,say,state/position"):
        stored = FilterChain([spec], nested(), ACTIONS).observation_space
        assert list(stored.spaces) == ["state", "pixels"]
        assert list(stored["state"].spaces) == ["mode"]


def test_info_keys():
    chain = FilterChain(["keep-infos:a,b/c,x%2Fy,7", "drop-infos:a/secret"], VECTOR, ACTIONS)
    assert all(map(chain.keeps_info, [("a",), ("a", "z"), ("b", "c"), ("x/y",), (7,)]))
    assert not any(map(chain.keeps_info, [("ab",), ("a", "secret", "z"), ("b", "d"), ("x", "y")]))
    assert chain.changes == {"infos"}


def test_scaled_actions_span_the_unit_range_and_come_back():
    space = Dict([("move", ACTIONS), ("gear", Discrete(3))])
    chain = FilterChain(["scale-actions"], VECTOR, space)
    assert chain.action_space == Dict([("move", Box(-1, 1, (2,))), ("gear", Discrete(3))])
    moves = np.float32([ACTIONS.low, ACTIONS.high, [0.5, 0.55], [8, 0.1]])
    stored = chain.start().actions({"move": moves, "gear": np.arange(4)})["move"]
    assert stored[:2].tolist() == [[-1, -1], [1, 1]]
    np.testing.assert_allclose(stored[2:], [[0, 0.5], [3, -1]], atol=1e-6)
    restored = [chain.start().restore_action({"move": move, "gear": 1}) for move in stored]
    np.testing.assert_allclose([each["move"] for each in restored], moves, atol=1e-6)
    assert all(each in space for each in restored[:3])
    assert not chain.actions_restore_exactly
    assert chain.log_prob_shift == pytest.approx(math.log(2.5 * 0.3))


def test_actions_scaled_by_a_power_of_two_come_back_exactly():
    space = Box(-2, 2, (50,))
    chain = FilterChain(["scale-actions"], VECTOR, space)
    (action,) = samples(space, 1)
    assert chain.actions_restore_exactly
    restored = chain.start().restore_action(chain.start().actions(action[None])[0])
    np.testing.assert_array_equal(restored, action, strict=True)


def test_reward_filters_apply_in_order_and_to_vectors():
    def rewards(*specs):
        return FilterChain(specs, VECTOR, ACTIONS).start().rewards(np.array([[-9, 0.5, 4]]))

    assert rewards("clip-rewards", "scale-rewards:2,shift=1").tolist() == [[-1, 2, 3]]
    assert rewards("scale-rewards:2,shift=1", "clip-rewards:0,inf").tolist() == [[0, 2, 9]]


def test_spellings_of_one_filter_give_one_setting():
    for spec in ("resize:8", "resize=8x8", " resize(size=8X8) "):
        assert FilterChain([spec], image(9, 9), ACTIONS).settings == ["resize:8x8"]


def test_no_filter_means_raw():
    chain, batch = FilterChain([], VECTOR, ACTIONS), np.zeros((2, 3))
    assert chain.start().observations(batch) is batch
    assert (chain.changes, chain.stateful, chain.settings) == (frozenset(), False, [])


@pytest.mark.parametrize(
    ("spec", "space", "message"),
    [
        ("resiz:64x64", VECTOR, "Did you mean resize"),
        ("", VECTOR, "no such filter"),
        ("resize", VECTOR, r"resize:SIZE\[,key=KEY\]"),
        ("resize:big", VECTOR, "WIDTHxHEIGHT"),
        ("resize:99999", VECTOR, "1 to 4096"),
        ("resize:8", VECTOR, r"needs an image.*float32 \(3,\)"),
        ("resize:4096", image(16, 5, 5), "limit"),
        ("grey", image(4, 9, 9), "three colour channels"),
        ("channels-first", image(4, 9, 9), "not first already"),
        ("stack:0", VECTOR, "1 to 256"),
        ("stack:two", VECTOR, "cannot read 'two'"),
        ("stack:2,size=3", VECTOR, "stack:COUNT"),
        ("cast:object", VECTOR, "float32"),
        ("keep:pixel", nested(), "no key 'pixel'.*pixels"),
        ("keep", nested(), "Name one key"),
        ("drop:a", Dict(a=VECTOR), "Nothing"),
        ("flatten", Dict(a=spaces.Sequence(VECTOR)), "drop:a"),
        ("clip-rewards:1,-1", VECTOR, "below"),
        ("scale-rewards:nan", VECTOR, "finite"),
    ],
)
def test_a_bad_filter_is_named_with_the_way_out(spec, space, message):
    with pytest.raises(UsageError, match=f"Filter {spec}: .*{message}"):
        FilterChain([spec], space, ACTIONS)


def test_only_bounded_continuous_actions_scale():
    for space, message in ((Discrete(2), "continuous"), (Box(0, np.inf, (1,)), "finite")):
        with pytest.raises(UsageError, match=message):
            FilterChain(["scale-actions"], VECTOR, space)


def test_specs_that_name_code_are_told_apart_without_importing():
    assert not runs_user_code(["resize:64x64", "keep:pixels", "keep:a.py:b", "cast:float32"])
    for spec in ("absent:name", "resize.py:name", "a/b.py:Name(x=1)", "a.b:c.d"):
        assert runs_user_code(["flatten", spec])


@pytest.mark.parametrize(
    ("spec", "rows", "columns"),
    [("flip", -1, 1), ("flip:horizontal", 1, -1), ("flip:both", -1, -1)],
)
def test_flip_turns_over_frames_and_their_depth(spec, rows, columns):
    space = Dict(pixels=image(6, 8, 3), depth=Box(0, 9, (6, 8)), state=Box(0, 1, (3, 3)))
    batch = batch_of(space, samples(space, 2))
    turned = {key: batch[key][:, ::rows, ::columns] for key in ("pixels", "depth")}
    np.testing.assert_equal(apply([spec], space, batch), batch | turned)
    after = apply(["channels-first", "stack:2", spec], space, batch)
    np.testing.assert_equal(after["pixels"][:, -1], np.moveaxis(turned["pixels"], -1, 1))
    alone = apply(["flip:key=depth"], space, batch)
    np.testing.assert_equal(alone, batch | {"depth": batch["depth"][:, ::-1]})
    with pytest.raises(UsageError, match="flip:horizontal"):
        apply(["flip:up"], space, batch)


@pytest.mark.parametrize("spec", ["flip", "resize:4"])
def test_poses_beside_a_camera_are_no_image(spec):
    space = Dict(camera=Box(0, 1, (6, 8, 3)), poses=Box(0, 1, (2, 4, 4)))
    batch = batch_of(space, samples(space, 2))
    found = apply([spec], space, batch)
    assert [key for key in batch if not np.array_equal(found[key], batch[key])] == ["camera"]
