"""SAC with a Huber loss for its critics, and a layer of its own that learns to predict rewards."""

from torch import nn

import paceline
from paceline.algorithms import Sac


class PredictingSac(Sac):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.predictor = nn.Linear(self.features.size, 1)

    def critic_loss(self, q, target, weight):
        """`q` is [2, B], and the others are [B]."""
        huber = nn.functional.huber_loss(q, target.expand_as(q), reduction="none")
        guess = self.predictor(self.features(self.batch.obs)).squeeze(1)
        error = (guess - self.batch.reward).square().mean()
        self.log("reward_error", error)
        return (weight * huber).mean() + self.config["weight"] * error


settings = {"algorithm": PredictingSac, "algorithm_config": {"weight": 0.1}}
summary = paceline.train(settings | {"env": "Pendulum-v1", "total_steps": 1_050}).summary
print("critic loss:", summary["critic_loss"])
print("reward error:", summary["custom_reward_error"])
