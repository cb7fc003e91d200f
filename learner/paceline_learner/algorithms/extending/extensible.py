"""What a user's subclass of an algorithm can use in its losses, and how its layers are trained."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from paceline_core.errors import RunError
from paceline_core.policy.actions import masked
from paceline_core.policy.networks.features import Features
from paceline_core.policy.policy import Policy
from paceline_core.roles.custom_numbers import PREFIX, check_keys
from paceline_core.settings.algorithms.base import AlgorithmSettings
from paceline_learner.algorithms.protocol import Figures, Update
from paceline_learner.parallel.share import ALONE
from paceline_learner.training.capture.captured import Captured
from paceline_learner.training.optimiser import Optimiser
from paceline_learner.training.saving import OWN_LAYERS, parts_of

Rows = TypeVar("Rows")


class Extensible(Generic[Rows]):
    """The members that every algorithm offers to its subclasses' losses."""

    SAVED: ClassVar[dict[str, str]]
    policy: Policy
    _settings: AlgorithmSettings
    learner_share = ALONE  # this learner's part of each batch; see `share_batches`

    batch: Rows
    """The rows of the update under way. With several learners, only this one's share."""

    features: Features
    """The policy's encoder. `features(obs)` is float32 [B, `features.size`]."""

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The setting `algorithm_config`."""
        return _Config(copy.deepcopy(self._settings.algorithm_config))

    def outputs(self, obs: Mapping[str, Tensor]) -> Tensor:
        """What the policy's network gives for `obs`, [B, outputs].

        These are Q-values under DQN, logits for other discrete actions, and the action before tanh
        under TD3 and offline. Otherwise any logits come first, then the means, then their log stds.
        """
        return masked(self.policy.network(self.policy.features(obs)), obs)

    def batch_mean(self, values: Tensor) -> Tensor:
        """`values.mean()`, over the rows of all learners. Each must call it at the same places."""
        return self.learner_share.mean(values)

    def log(self, key: str, value: Tensor | float) -> None:
        """Reports the mean of `value` as `custom_KEY`."""
        if key not in self._keys:
            check_keys([*self._keys, key])
            self._keys.add(key)
        try:
            self._logged[PREFIX + key] = torch.as_tensor(value).detach().double().mean()
        except (TypeError, ValueError, RuntimeError) as error:
            raise RunError(f"log({key!r}) needs a number or a tensor: {error}") from error

    @cached_property
    def _keys(self) -> set[str]:
        return set()

    @cached_property
    def _logged(self) -> Figures:
        return {}

    def _capture(self, learn: Callable[..., Update]) -> Captured[Update]:
        """`learn` takes a batch first. Its losses can then read that, and log."""

        def with_batch(batch: Any, *others: Any) -> Update:
            self.batch, self._logged = batch, {}
            update = learn(batch, *others)
            del self.batch  # a view, which would keep all the batches of its fetch
            return update._replace(figures=self.learner_share.figures(update.figures, self._logged))

        return Captured(with_batch)


class _Config(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise _MissingKeyError(f"algorithm_config has no {key!r}; it has {list(self)}")


class _MissingKeyError(RunError, KeyError):
    """A restart would not help."""

    __str__ = RunError.__str__


def adopt_layers(algorithm: Any, device: torch.device) -> None:
    """Moves, trains and saves the modules and parameters that a subclass has as attributes.

    Every optimiser gets them, so each is trained by whichever losses depend on it.
    """
    parts, attributes = list(parts_of(algorithm)), vars(algorithm)
    taken = {id(tensor) for part in parts for tensor in _tensors(part)}
    managed = {  # by the user, so `ignored_members` refuses them
        id(parameter)
        for each in attributes.values()
        if isinstance(each, torch.optim.Optimizer)
        for group in each.param_groups
        for parameter in group["params"]
    }
    layers = nn.Module()
    for name, part in attributes.items():
        if (new := {*map(id, _tensors(part))} - taken) and not new & managed:
            setattr(layers, f"own_{name}", part)  # not to clash with a name of torch's
    if not _tensors(layers.to(device)):
        return
    for optimiser in (part for part in parts if isinstance(part, Optimiser)):
        optimiser.add(each for each in layers.parameters() if id(each) not in taken)
    setattr(algorithm, OWN_LAYERS, layers)
    algorithm.SAVED = {OWN_LAYERS: OWN_LAYERS} | algorithm.SAVED  # first, to be named in a misfit


def _tensors(part: object) -> list[Tensor]:
    if isinstance(part, nn.Module):
        return [*part.parameters(), *part.buffers()]
    return [part] if isinstance(part, nn.Parameter) else []
