"""TD3+BC (Fujimoto and Gu 2021, arXiv:2106.06860)."""

from torch import Tensor

from paceline_core.settings.algorithms.offline import Td3BcSettings
from paceline_learner.algorithms.protocol import Figures
from paceline_learner.algorithms.td3 import Td3

_LEAST_SIZE = 1e-8  # of the values, which are all 0 for a critic whose units have died


class Td3Bc(Td3):
    """TD3 whose actor also stays near the dataset's actions, where the critics can be trusted.

    The actor minimises the sum of `actor_loss` and `bc_loss`.
    """

    base_algorithm = "td3_bc"
    _settings: Td3BcSettings

    def actor_loss(self, q: Tensor) -> Tensor:
        """`q` is the first critic's values of the actor's own actions, [B]."""
        size = self.learner_share.mean(q.detach().abs()).clamp(min=_LEAST_SIZE)
        return -self._settings.q_weight * q.mean() / size

    def bc_loss(self, action: Tensor, taken: Tensor) -> Tensor:
        """The actor's own actions and the dataset's are [B, A], scaled to [-1, 1]."""
        return (action - taken).square().mean()

    def _actor_objective(self, q: Tensor, action: Tensor, taken: Tensor) -> tuple[Tensor, Figures]:
        actor_loss, bc_loss = self.actor_loss(q), self.bc_loss(action, taken)
        figures = {"actor_loss": actor_loss, "bc_loss": bc_loss, "q_mean": q.mean()}
        return actor_loss + bc_loss, {name: each.detach() for name, each in figures.items()}
