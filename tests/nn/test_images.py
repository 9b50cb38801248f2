import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lightmeta import SAC, nn
from lightmeta.functional.images import random_shift
from lightmeta.spaces import Field
from support import fit, make, returns_after, small_data


def test_a_shift_is_a_crop_of_the_padded_image():
    images = torch.randint(256, (1, 5, 7, 4), dtype=torch.uint8)
    padded = np.pad(images[0], ((2, 2), (2, 2), (0, 0)), "edge")
    crops = {padded[top : top + 5, left : left + 7].tobytes() for top in range(5) for left in range(5)}
    assert {image.numpy().tobytes() for image in random_shift(images.expand(500, -1, -1, -1), 2)} == crops
    assert torch.equal(random_shift(images, 0), images)


@pytest.mark.parametrize(
    ("shape", "order"),
    [((8, 6), (0, 1)), ((8, 6, 3), (0, 1, 2)), ((3, 8, 6), (1, 2, 0)), ((2, 8, 6, 3), (1, 2, 0, 3))],
    ids=["grey", "channels-last", "channels-first", "stacked-frames"],
)
def test_images_are_flattened_with_channels_last(shape, order):
    field, image = Field(kind="image", shape=shape), np.random.default_rng(0).integers(256, size=shape)
    assert field.image_shape[:2] == (8, 6)
    np.testing.assert_equal(field.flatten([image])[0], image.transpose(order).ravel())


def test_replay_keeps_pixels_as_bytes_and_loses_nothing():
    data = small_data("toys:Camera")
    model = SAC(data.spec, replay_capacity=20, normalize_observations=True)
    seen = []
    model.take_in = lambda trials, ids: (seen.append(trials), SAC.take_in(model, trials, ids))
    fit(model, data, 1)
    stored, steps = model.replay.state_dict(), model.replay.sample_steps(50)
    assert (stored["pixels"].dtype, stored["pixels"].shape[2], stored["rows"].shape[1]) == (
        torch.uint8,
        144,
        13,
    )
    real = torch.cat([seen[0].observation, seen[0].next_observation], -1).flatten(0, 1).tolist()
    assert all(row in real for row in torch.cat([steps.observation, steps.next_observation], -1).tolist())
    # The numbers come first and are standardised. Pixels are only scaled.
    assert model.normalizer.observations.mean.tolist() == pytest.approx([1.5, -1], abs=1e-3)
    assert_close(model.normalizer.observation(steps.observation)[:, 2:], steps.observation[:, 2:] / 127.5 - 1)


def test_weights_start_orthogonal():
    layers = [layer for layer in nn.ConvEncoder().built(20, 12, 3).network if hasattr(layer, "weight")]
    for layer, gain in zip(layers, [2, 2, 2, 1], strict=True):
        weight = layer.weight.flatten(1)
        assert_close(weight @ weight.T, gain * torch.eye(len(weight)))
        assert not layer.bias.any()


def test_updates_are_augmented_in_any_mode_and_acting_never_is():
    model, data = make("pearl-pixels")
    fit(model, data, 40)
    steps = model.eval().replay.sample_steps(20)
    plain = model.agent().perceive(steps.observation)
    assert torch.equal(plain, model.train().agent().perceive(steps.observation))
    batch = model.eval().perception.transitions(steps, model.normalizer)
    assert torch.equal(batch.features[:, :2], plain[:, :2]) and not torch.equal(batch.features, plain)
    assert batch.features.requires_grad and not batch.next_features.requires_grad


@pytest.mark.parametrize(("visible", "least", "most"), [(True, 0.8, 1), (False, -0.3, 0.3)])
def test_sac_learns_from_an_image_only_if_that_shows_the_cue(visible, least, most):
    settings = {"batch_size": 32, "warmup_steps": 200, "learning_rate": 3e-3, "temperature": 0.02}
    encoder, data = nn.ConvEncoder(channels=[8], size=8), {"env_kwargs": {"visible": visible}}
    _, (value,) = returns_after(SAC, "toys:Lamp", 500, data, image_encoder=encoder, **settings)
    assert least < value <= most
