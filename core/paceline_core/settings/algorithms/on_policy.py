"""The settings of the algorithms that train in rounds, on each step soon after it was taken."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator

from paceline_core.policy.spec import HeadName, PolicySpec
from paceline_core.settings.algorithms.base import CriticSettings, Exploration, MemorySettings
from paceline_core.settings.algorithms.off_policy import why_not_discrete
from paceline_core.settings.values import (
    Auto,
    Coefficient,
    Count,
    OptionalRate,
    Positive,
    Real,
    Schedule,
    Share,
)
from paceline_core.spaces.codec import Spaces

KL_COEFF_RANGE = (1e-4, 1e4)  # so that it can come back after a long stretch on one side

_LOG_STD_INIT = -0.5
_NULL_IS_ONE = BeforeValidator(lambda value: 1 if value is None else value)


class OnPolicySettings(MemorySettings):
    """The base for on-policy algorithms. Any other algorithm trains from replay."""

    allows_policy_lag: ClassVar[bool] = True  # whether sampling may run ahead of training

    lambda_: Annotated[Real, Field(ge=0, le=1)] = 1.0
    """The lambda of GAE, V-trace or Q(lambda): 0 looks one step ahead, and 1 to the end of the
    slice."""

    reward_scale: Annotated[Auto[Positive], _NULL_IS_ONE] = 1.0
    """Multiplies rewards, for training only. `auto` divides them by the running standard deviation
    of the discounted return, and clips them to ±10. Null is 1."""

    def _common_spec(self, spaces: Spaces, **own: Any) -> PolicySpec:
        return super()._common_spec(spaces, records_behaviour=True, **own)


class PqnSettings(OnPolicySettings):
    allows_policy_lag = False

    epsilon: Share = Schedule((0, 100_000), (1.0, 0.05))
    """The chance of a random action. May be a schedule, over the steps of all workers together."""

    @field_validator("hidden_sizes")
    @classmethod
    def _with_a_layer(cls, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if not sizes:
            raise ValueError("needs a layer under pqn, since layer norm is only in hidden layers")
        return sizes

    @property
    def exploration(self) -> Exploration:
        return Exploration("epsilon", self.epsilon)

    def why_incompatible(self, spaces: Spaces) -> str | None:
        return why_not_discrete(spaces)

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        return self._common_spec(spaces, head="q_values")


class ActorCriticSettings(OnPolicySettings, CriticSettings):
    """The base for those that train a policy's distribution, and a value network beside it."""

    standardize_advantages: bool = False
    """Gives the advantages of each training round a mean of 0 and a standard deviation of 1."""

    entropy_coeff: Coefficient = Schedule.constant(0.01)
    """The weight of the entropy bonus. May be a schedule."""

    vf_loss_coeff: Positive = 0.5
    """The weight of the value loss. It matters only with shared layers, such as an encoder, or when
    `grad_clip` is reached."""

    vf_share_layers: bool = False
    """The value function shares the policy's hidden layers."""

    central_critic: bool = False
    """For a PettingZoo env, the value function also reads the env's `state()`, or else all agents'
    observations, as in MAPPO. The policy still reads only its own."""

    log_std_init: Annotated[Real, Field(ge=-10, le=10)] = _LOG_STD_INIT
    """The first value of the learned log standard deviation of Box actions, with each bounded axis
    scaled to [-1, 1]."""

    @property
    def update_schedules(self) -> dict[str, Schedule]:
        return super().update_schedules | {"entropy_coeff": self.entropy_coeff}

    def why_incompatible(self, spaces: Spaces) -> str | None:
        return spaces.why_untrainable

    def why_unused(self, spaces: Spaces) -> str | None:
        if not spaces.action.axes and self.log_std_init != _LOG_STD_INIT:
            return f"log_std_init={self.log_std_init:g} has no effect on its Discrete actions"
        return None

    def policy_spec(self, spaces: Spaces, prioritized: bool) -> PolicySpec:
        head: HeadName = "categorical"
        if spaces.action.axes:
            head = "mixed" if spaces.action.choices else "gaussian"
        return self._common_spec(spaces, head=head)


class ClippingSettings(ActorCriticSettings):
    """The base for those whose loss may clip a probability ratio."""

    clip_param: OptionalRate = None
    """Clips the probability ratio to 1 plus or minus this. May be a schedule. Null turns off
    clipping, and also appo's target network."""

    @property
    def update_schedules(self) -> dict[str, Schedule]:
        clipping = {"clip_param": self.clip_param} if self.clip_param else {}
        return super().update_schedules | clipping


class PpoSettings(ClippingSettings):
    allows_policy_lag = False

    kl_coeff: Annotated[Real, Field(ge=0, le=KL_COEFF_RANGE[1])] = 0.2
    """The first weight of the penalty on the KL from the policy that acted. 0 is no penalty."""

    kl_target: Positive | None = 0.01
    """After each training round, `kl_coeff` doubles if the KL is over 1.5 times this, and halves if
    it is under two thirds of it. Null keeps it fixed."""

    kl_stop: Positive | None = None
    """Skips the rest of a training round once a minibatch's KL is over this. Null is never."""

    vf_clip_param: Positive | None = None
    """Clips how far a value may move in one training round. Null is no limit."""

    @property
    def adapts_kl_coeff(self) -> bool:
        return bool(self.kl_coeff and self.kl_target)


class VtraceSettings(ClippingSettings):
    vtrace_clip_rho_threshold: Annotated[Real, Field(ge=1, le=1e6)] = 1.0
    """The largest importance weight of a step's own error in the value targets."""

    vtrace_clip_pg_rho_threshold: Annotated[Positive, Field(le=1e6)] = 1.0
    """The largest importance weight in the policy gradient."""

    vtrace_drop_last_ts: bool = False
    """Leaves the last step of each unfinished slice out of the loss, and bootstraps from the
    observation before it. The last step of an episode always stays."""

    target_network_update_freq: Count = 1000
    """Env steps between copies to the target network, each made as a training round ends."""
