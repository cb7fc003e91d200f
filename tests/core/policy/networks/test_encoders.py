"""The built-in image networks."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.nn.functional import conv2d

from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.spaces.codec import Spaces


def small(shape, frames):
    spaces = Spaces.of(Box(0, 255, shape, np.uint8), Discrete(2))
    spec = PolicySpec(
        spaces=spaces, hidden_sizes=(), head="q_values", encoder="small", frame_stack=frames
    )
    return Policy(spec, torch.Generator().manual_seed(0)).features


@pytest.mark.parametrize("frames", [1, 2, 4])
def test_small_reads_the_newest_frame_and_its_differences_from_the_others(frames):
    features, generator = small((44, 36, 3), frames), torch.Generator().manual_seed(0)
    stack = torch.randint(256, (2, frames, 44, 36, 3), dtype=torch.uint8, generator=generator)
    *older, newest = (stack.permute(0, 1, 4, 2, 3) / 255).unbind(1)
    x = torch.cat([*(4 * (frame - newest) for frame in older), newest], dim=1)
    first, first_bias, second, second_bias, last, last_bias = features.parameters()
    x = conv2d(conv2d(x, first, first_bias, stride=4).relu(), second, second_bias, stride=2).relu()
    expected = (x.flatten(1) @ last.T + last_bias).relu()
    assert (first.shape, second.shape) == ((16, 3 * frames, 8, 8), (32, 16, 4, 4))
    found = features({"obs": stack.squeeze(1)})
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(5, 5), (9, 17), (35, 90), (36, 36)])
def test_small_takes_images_of_any_size(shape):
    assert small(shape, 2)({"obs": torch.zeros(3, 2, *shape, dtype=torch.uint8)}).shape == (3, 256)
