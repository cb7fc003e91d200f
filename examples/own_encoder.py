"""An encoder of your own, which reads each part of a Dict observation in its own way."""

import gymnasium
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor, nn

import paceline

gymnasium.register(
    "LunarPendulum-v0",
    gymnasium.spec("Pendulum-v1").entry_point,
    max_episode_steps=200,
    kwargs={"g": 1.6},
)


def split_pendulum() -> gymnasium.Env:
    space = Dict({"angle": Box(-1, 1, (2,)), "speed": Box(-8, 8, (1,))})
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("LunarPendulum-v0"), lambda obs: {"angle": obs[:2], "speed": obs[2:]}, space
    )


class AngleEncoder(nn.Module):
    def __init__(self, space: Dict, features: int) -> None:
        super().__init__()
        self.angle = nn.Sequential(nn.Linear(space["angle"].shape[0], features), nn.Tanh())

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        """Floats [B, ...] for each key -> [B, features + 1]."""
        return torch.cat([self.angle(obs["angle"]), obs["speed"] / 8], dim=1)


result = paceline.train(
    {
        "algorithm": "ppo",
        "env": split_pendulum,
        "encoder": AngleEncoder,
        "encoder_config": {"features": 15},
        "total_steps": 2_000,
    }
)
obs, _ = split_pendulum().reset()
print("torque:", paceline.load_policy(result.path).act(obs))
