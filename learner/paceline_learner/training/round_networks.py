"""Runs an on-policy algorithm's networks over a whole training round."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from paceline_core.data.fragment import BEGINS
from paceline_core.policy.networks.layers import rows_of
from paceline_core.policy.policy import Policy
from paceline_core.spaces.columns import Array
from paceline_learner.parallel.share import ALONE
from paceline_learner.training.batches import Trajectories, WholeRound

_MOST_FEATURES = 1 << 22  # at a time, since a round of images is far larger as floats

Obs = Mapping[str, Tensor]
Network = Callable[[Obs], tuple[Tensor, ...]]


class RoundNetworks(ABC):
    """Networks that can value an observation, and so can bootstrap a round's slices."""

    policy: Policy
    learner_share = ALONE

    @abstractmethod
    def values(self, obs: Obs) -> tuple[Tensor]:
        """Raw observations [B, ...] -> their values [B]."""

    @torch.no_grad()
    def evaluate(self, obs: Obs, network: Network) -> list[Tensor]:
        """What `network` gives for a whole round. Each learner works out a part of it."""

        def of_rows(rows: slice) -> list[Tensor]:
            return self._in_pieces({name: leaf[rows] for name, leaf in obs.items()}, network)

        return self.learner_share.across(
            of_rows, len(next(iter(obs.values()))), partial(_firsts, obs)
        )

    def _in_pieces(self, obs: Obs, network: Network) -> list[Tensor]:
        spec = self.policy.spec
        numbers = spec.frame_stack * spec.spaces.observation.size + spec.spaces.state_size
        rows = max(1, _MOST_FEATURES // numbers)
        columns = zip(*map(network, _pieces(obs, rows)), strict=True)
        return [torch.cat(pieces) if len(pieces) > 1 else pieces[0] for pieces in columns]

    def evaluate_round(
        self, trajectories: Trajectories, network: Network
    ) -> tuple[WholeRound, list[Tensor]]:
        """The round, and what `network` gives for each of its steps. Values must come last."""
        found, acted_on = self.evaluate(trajectories.obs, network), trajectories.acted_on
        whole = trajectories.as_round(rows_of(found[-1], acted_on + 1))
        return whole, [rows_of(each, acted_on) for each in found]

    def bootstrapped(self, trajectories: Trajectories) -> WholeRound:
        """The round, from only the observations that close its slices. Not for memory."""
        lasts = trajectories.last.nonzero().squeeze(1)
        closing = rows_of(trajectories.acted_on, lasts) + 1
        obs = {name: rows_of(leaf, closing) for name, leaf in trajectories.obs.items()}
        (values,) = self.evaluate(obs, self.values)
        bootstrap = torch.zeros_like(trajectories.reward).index_copy_(0, lasts, values)
        return trajectories.as_round(bootstrap)


def _firsts(obs: Obs) -> Array | None:
    """For a policy with memory, the rows that begin sequences."""
    return obs[BEGINS].nonzero().squeeze(1).cpu().numpy() if BEGINS in obs else None


def _pieces(obs: Obs, rows: int) -> Iterator[Obs]:
    """Splits `obs` into pieces of about `rows` rows, without cutting a sequence."""
    cuts = list(range(rows, len(next(iter(obs.values()))), rows))
    if (firsts := _firsts(obs)) is not None:
        cuts = sorted(set(firsts[firsts.searchsorted(cuts, "right") - 1].tolist()) - {0})
    for leaves in zip(*(leaf.tensor_split(cuts) for leaf in obs.values()), strict=True):
        yield dict(zip(obs, leaves, strict=True))
