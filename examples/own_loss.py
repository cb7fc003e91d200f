"""SAC with a Huber loss for its critics."""

from torch import Tensor, nn

import paceline
from paceline.algorithms import Sac


class HuberSac(Sac):
    def critic_loss(self, q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """`q` is [2, B], and the others are [B]."""
        errors = nn.functional.huber_loss(q, target.expand_as(q), reduction="none")
        return (weight * errors).mean()


result = paceline.train({"algorithm": HuberSac, "env": "Pendulum-v1", "total_steps": 1_050})
print("critic loss:", result.summary["critic_loss"])
