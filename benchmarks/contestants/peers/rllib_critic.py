"""Gives RLlib's SAC the critics that the others have. Its own have ten times the weights."""

from itertools import pairwise

import torch
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT
from torch import Tensor, nn


class JoinedInputs(nn.Sequential):
    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        joined = torch.cat([batch[Columns.OBS], batch[Columns.ACTIONS]], dim=-1)
        return {ENCODER_OUT: super().forward(joined)}


class PlainCritics(SACCatalog):
    def build_qf_encoder(self, framework: str) -> nn.Module:
        inputs = self.observation_space.shape[0] + self.action_space.shape[0]
        sizes = pairwise([inputs, *self._model_config_dict["fcnet_hiddens"]])
        return JoinedInputs(*(layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())))
