"""What roles in other processes need of the user's script or notebook, and cannot import."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec

from paceline_actors.envs.source import find_spec, with_its_module
from paceline_core.errors import InputError, fault
from paceline_core.settings.algorithms.variants import is_atari
from paceline_core.settings.env import EnvSettings
from paceline_core.settings.resolved import Settings
from paceline_core.user_code import adopt, cannot_be_imported, is_instance, look_up, pack

_FOR_AN_INSTANCE = "each worker needs a copy for on_sample_end, so give that a callback of its own"


@dataclass(frozen=True)
class PackedCode:
    """The user's code, pickled piece by piece, so that a role imports only what it runs."""

    code: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)  # by setting and name
    registrations: Mapping[str, bytes] = field(default_factory=dict)  # of env ids

    def unpack(self, *keys: str) -> None:
        """Makes the code that these settings name available here. `env` brings its wrappers."""
        for key in [*keys, "env_wrappers"] if "env" in keys else keys:
            adopt(self.code.get(key, {}).items())
        for env_id, packed in self.registrations.items() if "env" in keys else ():
            with contextlib.suppress(ImportError):  # which matters only if the id is ever made
                gymnasium.registry[env_id] = cloudpickle.loads(packed)


def pack_for_roles(settings: Settings, worker_callbacks: Iterable[str]) -> PackedCode:
    """Packs all that the run's roles need. Raises `InputError` for what cannot be pickled."""
    if settings.rollout.in_one_process:
        return PackedCode()  # all roles are threads of this process
    return pack_code(
        settings.env,
        encoder=[settings.training.encoder],
        algorithm=[settings.algorithm_class or ""],
        callbacks=worker_callbacks,
        self_play_opponent=[settings.agents.self_play_opponent],
    )


def pack_code(settings: EnvSettings, **others: Iterable[str]) -> PackedCode:
    env, wrappers = with_its_module(settings.env), settings.code_names[1:]
    code = {
        key: {
            name: _packed(key, name, found)
            for name in filter(cannot_be_imported, names)
            if (found := look_up(name)) is not None
        }
        for key, names in {"env": [env], "env_wrappers": wrappers, **others}.items()
    }
    # A module that every role can import registers its own ids.
    known_to_all = not env or is_atari(env) or (":" in env and not cannot_be_imported(env))
    return PackedCode(code, {} if known_to_all else _registrations(env))


def _registrations(env: str) -> dict[str, bytes]:
    """The env's entry in gymnasium's registry; and all others, if the env's code may make them."""
    own, packed = None, {}
    with contextlib.suppress(InputError):  # whoever builds it will say so
        own = None if look_up(env) else find_spec(env)
    if own is None or not _is_gymnasiums(own):
        for spec in list(gymnasium.registry.values()):
            with contextlib.suppress(InputError):
                packed[spec.id] = pack(_without_names_in_script(spec))
    if own is not None:
        packed[own.id] = _packed("env", env, _without_names_in_script(own))
    return packed


def _is_gymnasiums(spec: EnvSpec) -> bool:
    return isinstance(spec.entry_point, str) and spec.entry_point.startswith("gymnasium.")


def _without_names_in_script(spec: EnvSpec) -> EnvSpec:
    """An entry point such as `__main__:Maze` becomes the class itself."""
    entries = {"entry_point": spec.entry_point, "vector_entry_point": spec.vector_entry_point}
    own = {key: name for key, name in entries.items() if isinstance(name, str)}
    return replace(spec, **{key: look_up(n) for key, n in own.items() if cannot_be_imported(n)})


def _packed(key: str, name: str, code: Any) -> bytes:
    try:
        return pack(code, _FOR_AN_INSTANCE) if is_instance(name) else pack(code)
    except InputError as error:
        raise InputError(fault(key, name, str(error))) from error
