"""Settings that do something only when others allow it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from paceline_core.settings.launch import RAY_KEYS


class _Condition(NamedTuple):
    switches: tuple[str, ...]
    holds: Callable[..., bool]  # given the switches' values
    otherwise: str
    passing: bool = False


_PRIORITIZED = _Condition(("prioritized_replay",), bool, "without prioritized_replay=true")
_CONDITIONS = {
    **dict.fromkeys(
        ["recurrent_size", "max_seq_len"], _Condition(("recurrent",), bool, "without recurrent")
    ),
    "max_lead_steps": _Condition(
        ("training_intensity",), lambda chosen: chosen != "free", "under training_intensity=free"
    ),
    "prioritized_replay_alpha": _PRIORITIZED,
    "prioritized_replay_beta": _PRIORITIZED,
    "prioritized_replay_eps": _PRIORITIZED,
    "worker_side_prioritization": _PRIORITIZED,
    "target_noise_clip": _Condition(("target_noise",), bool, "while target_noise is 0"),
    "exploration_spread": _Condition(
        ("num_workers", "num_envs_per_worker"),
        lambda workers, envs: max(workers, envs) > 1,
        "with one worker that has one env",
        passing=True,
    ),
    "log_std_init": _Condition(
        ("init_from",), lambda source: not source, "with init_from, whose policy has its own"
    ),
    "kl_target": _Condition(("kl_coeff",), bool, "while kl_coeff is 0"),
    "target_network_update_freq": _Condition(("clip_param",), bool, "without clip_param"),
    "vf_share_layers": _Condition(("hidden_sizes",), bool, "without hidden layers"),
    "vtrace_drop_last_ts": _Condition(
        ("batch_mode",),
        lambda mode: mode == "truncate_episodes",
        "under batch_mode=complete_episodes, where no slice is unfinished",
    ),
    **dict.fromkeys(
        ["tls_key", "tls_authority", "tls_name"],
        _Condition(("tls_certificate",), bool, "without tls_certificate"),
    ),
    **dict.fromkeys(
        RAY_KEYS, _Condition(("launcher",), lambda name: name == "ray", "under launcher=local")
    ),
    "evaluation_episodes": _Condition(
        ("evaluation_interval_steps",), bool, "without evaluation_interval_steps"
    ),
}


class Inert(NamedTuple):
    key: str
    switches: tuple[str, ...]  # the keys that make it so
    why: str
    passing: bool  # whether a run may change the switches as it goes on, but not the key


def inert_settings(chosen: Mapping[str, Any]) -> Iterator[Inert]:
    """The keys of `chosen` that do nothing."""
    for key, (switches, holds, otherwise, passing) in _CONDITIONS.items():
        if chosen.keys() >= {key, *switches} and not holds(*(chosen[each] for each in switches)):
            yield Inert(key, switches, otherwise, passing)
