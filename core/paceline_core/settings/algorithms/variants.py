"""The table of algorithms: each name stands for a class of settings, and its own defaults.

docs/architecture.md says how to add one.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline_core.settings.algorithms.base import AlgorithmSettings
from paceline_core.settings.algorithms.off_policy import (
    DqnSettings,
    FlashSacSettings,
    SacSettings,
    Td3Settings,
)
from paceline_core.settings.algorithms.offline import (
    BcSettings,
    IqlSettings,
    OfflineSettings,
    Td3BcSettings,
)
from paceline_core.settings.algorithms.on_policy import (
    OnPolicySettings,
    PpoSettings,
    PqnSettings,
    VtraceSettings,
)

_FLASH_SAC = {
    "training_intensity": 512,
    "train_batch_size": 512,
    "num_steps_sampled_before_learning_starts": 10_000,
    "tau": 0.01,
}
_DDPG = {"twin_q": False, "policy_delay": 1, "target_noise": 0}
_DQN = {"training_intensity": 8, "train_batch_size": 32, "lr": 5e-4}
# The steps of a sequence are much alike, so a batch needs more of them.
_DQN_WITH_MEMORY = {"training_intensity": 32, "train_batch_size": 320}
_APEX = {
    "training_intensity": 1,
    "num_workers": 2,
    "rollout_fragment_length": 50,
    "num_replay_shards": 2,
    "n_step": 3,
    "prioritized_replay": True,
    "worker_side_prioritization": True,
}
_APEX_DQN = {
    "train_batch_size": 512,
    "epsilon": 0.4,
    "exploration_spread": 7,
    "target_network_update_freq": 50_000,
}

_ON_POLICY = {"hidden_sizes": [64, 64]}
_PPO = _ON_POLICY | {
    "training_intensity": 10,
    "train_batch_size": 2048,
    "minibatch_size": 64,
    "rollout_fragment_length": 128,
    "lambda_": 0.95,
    "standardize_advantages": True,
    "clip_param": 0.2,
    "entropy_coeff": 0,
    "grad_clip": 0.5,
}
_A2C = _ON_POLICY | {
    "train_batch_size": 80,
    "rollout_fragment_length": 20,
    "lr": 7e-4,
    "kl_coeff": 0,
    "grad_clip": 0.5,
}
_IMPALA = _ON_POLICY | {"rollout_fragment_length": 50, "lr": 5e-4, "grad_clip": 40}
_PQN = {
    "training_intensity": 4,
    "train_batch_size": 512,
    "minibatch_size": 128,
    "rollout_fragment_length": 32,
    "hidden_sizes": [128, 128],
    "layer_norm": True,
    "lambda_": 0.65,
    "grad_clip": 10,
}

ATARI_DEFAULTS = {"frame_stack": 4, "clip_rewards": 1}


class Variant(NamedTuple):
    """What the name of an algorithm stands for."""

    settings: type[AlgorithmSettings]
    defaults: Mapping[str, Any]  # where they differ from those of the settings' classes
    with_memory: Mapping[str, Any] = {}  # where they differ again under `recurrent`

    @property
    def on_policy(self) -> bool:
        return issubclass(self.settings, OnPolicySettings)

    @property
    def offline(self) -> bool:
        return issubclass(self.settings, OfflineSettings)


ALGORITHMS = {
    "sac": Variant(SacSettings, {}),
    "flash_sac": Variant(FlashSacSettings, _FLASH_SAC),
    "td3": Variant(Td3Settings, {}),
    "ddpg": Variant(Td3Settings, _DDPG),
    "dqn": Variant(DqnSettings, _DQN, _DQN_WITH_MEMORY),
    "apex_dqn": Variant(DqnSettings, _DQN | _APEX | _APEX_DQN),
    "apex_ddpg": Variant(
        Td3Settings, _DDPG | _APEX | {"exploration_noise": 0.4, "exploration_spread": 2}
    ),
    "ppo": Variant(PpoSettings, _PPO),
    "a2c": Variant(PpoSettings, _A2C),
    "impala": Variant(VtraceSettings, _IMPALA),
    "appo": Variant(VtraceSettings, _IMPALA | {"training_intensity": 2, "clip_param": 0.4}),
    "pqn": Variant(PqnSettings, _PQN),
    "iql": Variant(IqlSettings, {}),
    "td3_bc": Variant(Td3BcSettings, {"observation_filter": "MeanStdFilter"}),
    "bc": Variant(BcSettings, {}),
}


def is_atari(env: object) -> bool:
    return bool(re.fullmatch(r"ALE/\w+-v5|\w+NoFrameskip-v[04]|ale_py:[\w/]+-v\d", str(env)))
