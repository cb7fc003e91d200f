"""An entry of RL Zoo's hyperparameters. Absent keys have Stable-Baselines3 2.9's defaults."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from paceline.cli.importing.entry import Entry, flattened, plain
from paceline.cli.importing.envs import code_name, env_named, first_log_std
from paceline.cli.importing.literals import read_literal
from paceline.cli.importing.networks import Layers, network_settings
from paceline_core.errors import InputError, fault
from paceline_core.settings.algorithms.variants import is_atari
from paceline_core.settings.values import read_list

Config = dict[str, Any]

_ACTIVATION = "policy_kwargs.activation_fn"
_GOALS = "replay_buffer_kwargs."
_ALL = {"n_envs": 1, "gamma": 0.99, "policy": "MlpPolicy", _ACTIVATION: "nn.ReLU"}
_ON_POLICY = _ALL | {
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    _ACTIVATION: "nn.Tanh",
    "policy_kwargs.ortho_init": True,
    "policy_kwargs.log_std_init": 0.0,
}
_PPO = _ON_POLICY | {
    "learning_rate": 3e-4,
    "n_steps": 2048,
    "batch_size": 64,
    "n_epochs": 10,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "normalize_advantage": True,
}
_OFF_POLICY = _ALL | {
    "learning_rate": 1e-3,
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "batch_size": 256,
    "tau": 0.005,
    "train_freq": 1,
    "gradient_steps": 1,
    _GOALS + "n_sampled_goal": 4,
}
_DQN = _OFF_POLICY | {
    "learning_rate": 1e-4,
    "batch_size": 32,
    "tau": 1.0,
    "train_freq": 4,
    "target_update_interval": 10_000,
    "exploration_fraction": 0.1,
    "exploration_initial_eps": 1.0,
    "exploration_final_eps": 0.05,
    "max_grad_norm": 10,
}
DEFAULTS: dict[str, Config] = {
    "ppo": _PPO,
    "ppo_lstm": _PPO
    | {
        "n_steps": 128,
        "batch_size": 128,
        "policy_kwargs.lstm_hidden_size": 256,
        "policy_kwargs.shared_lstm": False,
    },
    "a2c": _ON_POLICY
    | {
        "learning_rate": 7e-4,
        "n_steps": 5,
        "gae_lambda": 1.0,
        "normalize_advantage": False,
        "use_rms_prop": True,
    },
    "dqn": _DQN,
    "qrdqn": _DQN
    | {
        "learning_rate": 5e-5,
        "exploration_fraction": 0.005,
        "exploration_final_eps": 0.01,
        "max_grad_norm": None,
        "policy_kwargs.n_quantiles": 200,
    },
    "sac": _OFF_POLICY | {"learning_rate": 3e-4, "ent_coef": "auto", "target_update_interval": 1},
    "td3": _OFF_POLICY | {"policy_delay": 2, "target_policy_noise": 0.2, "target_noise_clip": 0.5},
    "ddpg": _OFF_POLICY,
}
_OWN_NAMES = {"ppo_lstm": "ppo", "qrdqn": "dqn"}
_LAYERS = {"sac": [256, 256], "td3": [400, 300], "ddpg": [400, 300]}
_LAYERS_AFTER_CNN = {name: [256, 256] for name in _LAYERS}

_IN_PYTHON = ("policy_kwargs", "monitor_kwargs", "normalize", "replay_buffer_kwargs")
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers:AtariWrapper"
_FRAME_STACK = "stable_baselines3.common.vec_env:VecFrameStack"
_SAME = {
    "use_sde": False,
    "optimize_memory_usage": False,
    "policy_kwargs.n_lstm_layers": 1,
    "policy_kwargs.normalize_images": True,
    "policy_kwargs.n_critics": 2,
}
_REASONS = {
    "use_sde": "exploration noise is drawn anew at each step here",
    **dict.fromkeys(
        ["policy_kwargs.log_std_init", "sde_sample_freq", "use_sde_at_warmup"],
        "it belongs to use_sde",
    ),
    _ACTIVATION: "there are no hidden layers",
    "callback": "Stable-Baselines3's callbacks cannot run here; see the setting callbacks",
    "policy_kwargs.features_extractor_class": "see the setting encoder",
    "policy_kwargs.optimizer_class": "the optimiser is always Adam here",
    "replay_buffer_class": "replay is plain, prioritized or with hindsight here",
}


def translate(
    given: Mapping[Any, Any], algorithm: str, env: str | None
) -> tuple[Config, list[str]]:
    """The settings, and notes on what differs. `env` is None where the entry serves many."""
    flat = dict(flattened(_with_literals_read(given), _IN_PYTHON))
    entry = Entry({**flat, "--entry": env} if env else flat, DEFAULTS[algorithm])
    config: Config = {"algorithm": _OWN_NAMES.get(algorithm, algorithm)}
    if env:
        config["env"] = env_named(entry, "--entry")
    else:
        entry.notes.append("env: the entry names none; give one as --entry, or add it")
    config |= _env(entry, env)
    config |= {
        "total_steps": entry.count("n_timesteps"),
        "num_envs_per_worker": entry.count("n_envs"),
    }
    config |= entry.copied(gamma="gamma") | {"lr": _schedule(entry, "learning_rate")}
    on_policy = algorithm in ("ppo", "ppo_lstm", "a2c")
    config |= _on_policy(entry, algorithm, config.get("env")) if on_policy else _replay(entry)
    if own := _OWN.get(algorithm):
        config |= own(entry)
    config |= _normalisation(entry, on_policy) | _network(entry, algorithm)
    config |= entry.copied(
        seed="seed",
        device="device",
        metrics_num_episodes_for_smoothing="stats_window_size",
        info_keys="monitor_kwargs.info_keywords",
    )
    entry.note_the_rest(_SAME, _REASONS)
    return config, entry.notes


def _with_literals_read(given: Mapping[Any, Any]) -> Config:
    read = dict(given)
    for key in _IN_PYTHON:
        try:
            if isinstance(given.get(key), str):
                read[key] = read_literal(given[key])
        except ValueError as error:
            raise InputError(fault(key, given[key], str(error))) from error
    if isinstance(options := read.get("normalize"), dict):  # which turn it on, even if empty
        read["normalize"] = {"norm_obs": True, "norm_reward": True} | options
    return read


def _env(entry: Entry, env: str | None) -> Config:
    config: Config = {"env_config": entry.mapping("env_kwargs")} if entry["env_kwargs"] else {}
    wrappers = _wrappers(entry, "env_wrapper")
    atari = next((keywords for name, keywords in wrappers if name == _ATARI_WRAPPER), None)
    if atari is not None and (env is None or is_atari(env)):
        wrappers.remove((_ATARI_WRAPPER, atari))  # Atari envs come preprocessed
        prefixed = {f"AtariWrapper.{key}": value for key, value in atari.items()}
        own = Entry(
            prefixed, {"AtariWrapper.terminal_on_life_loss": True, "AtariWrapper.clip_reward": True}
        )
        config["clip_rewards"] = own.switch("AtariWrapper.clip_reward")
        keywords = own.copied(
            **{key: f"AtariWrapper.{key}" for key in ("terminal_on_life_loss", "screen_size")}
        )
        config["env_config"] = config.get("env_config", {}) | keywords
        same = {"noop_max": 30, "frame_skip": 4}
        own.note_the_rest({f"AtariWrapper.{key}": value for key, value in same.items()}, {})
        entry.notes += own.notes
    elif is_atari(env):
        config["clip_rewards"] = False
        entry.note("--entry", "Atari's frames are always skipped and resized here")
    if wrappers:
        config["env_wrappers"] = [{name: kw} if kw else name for name, kw in wrappers]

    frames = entry.count("frame_stack") if entry["frame_stack"] else 1
    for name, keywords in _wrappers(entry, "vec_env_wrapper"):
        if name == _FRAME_STACK and list(keywords) == ["n_stack"]:
            frames *= Entry(keywords, {}).count("n_stack")
        else:
            entry.notes.append(fault("vec_env_wrapper", name, "left out; wrap each env instead"))
    return config | ({"frame_stack": frames} if frames > 1 or "clip_rewards" in config else {})


def _wrappers(entry: Entry, key: str) -> list[tuple[str, Config]]:
    wrappers = []
    for wrapper in read_list(entry[key]):
        match list(wrapper.items()) if isinstance(wrapper, dict) else [(wrapper, None)]:
            case [(str(name), dict() | None as keywords)]:
                wrappers.append((code_name(name), keywords or {}))
            case _:
                raise entry.fault(key, "each must be a class's path, or that over its keywords")
    return wrappers


def _schedule(entry: Entry, key: str) -> Any:
    """`lin_0.001` falls from that to 0 over the run."""
    if not (isinstance(text := entry[key], str) and text.startswith("lin_")):
        return plain(entry.number(key))
    try:
        return [[0, float(text.removeprefix("lin_"))], [entry.count("n_timesteps"), 0]]
    except ValueError:
        raise entry.fault(key, "must be a number, or like lin_0.001") from None


def _on_policy(entry: Entry, algorithm: str, env: str | None) -> Config:
    steps = entry.count("n_steps")
    config: Config = {
        "rollout_fragment_length": steps,
        "train_batch_size": (batch := steps * entry.count("n_envs")),
        "standardize_advantages": entry.switch("normalize_advantage"),
    }
    config |= entry.copied(
        lambda_="gae_lambda",
        entropy_coeff="ent_coef",
        vf_loss_coeff="vf_coef",
        grad_clip="max_grad_norm",
    )
    if algorithm != "a2c":
        config["minibatch_size"] = min(entry.count("batch_size"), batch)
    entry.expect("use_rms_prop", [False], _REASONS["policy_kwargs.optimizer_class"])
    entry.expect("policy_kwargs.ortho_init", [False], "weights do not start orthogonal here")
    if entry.switch("use_sde"):  # under which log_std_init is not that of the actions
        entry.note("use_sde", f"left out; {_REASONS['use_sde']}")
        return config
    spread = first_log_std(entry, "policy_kwargs.log_std_init", env)
    if spread:
        entry.note("policy_kwargs.log_std_init", "it differs if the actions' bounds are not ±1")
    return config | spread


def _ppo(entry: Entry) -> Config:
    config = {
        "training_intensity": entry.count("n_epochs"),
        "clip_param": _schedule(entry, "clip_range"),
        "kl_coeff": 0,
    }
    if entry["target_kl"] is not None:  # it stops at 1.5 times its target
        config["kl_stop"] = plain(1.5 * entry.number("target_kl"))
    if entry["clip_range_vf"] is not None:
        if isinstance(clip := _schedule(entry, "clip_range_vf"), list):
            entry.note("clip_range_vf", "vf_clip_param has no schedule, and keeps the first value")
            clip = clip[0][1]
        config["vf_clip_param"] = clip if clip > 0 else None
    return config


def _ppo_lstm(entry: Entry) -> Config:
    entry.expect("policy_kwargs.shared_lstm", [True], "actor and critic share one LSTM here")
    return _ppo(entry) | {
        "recurrent": "lstm",
        "recurrent_size": entry.count("policy_kwargs.lstm_hidden_size"),
        "max_seq_len": min(entry.count("n_steps"), entry.count("batch_size")),
    }


def _replay(entry: Entry) -> Config:
    config = entry.copied(
        replay_capacity="buffer_size", learning_starts="learning_starts", n_step="n_steps"
    )
    if "episode" in read_list(entry["train_freq"]):
        entry.note("train_freq", "updates are spread over the episode here")
        entry.expect("gradient_steps", [-1], "left out; there is one update for each step")
    if str(entry["replay_buffer_class"]).endswith("HerReplayBuffer"):
        config |= _hindsight(entry)
    else:
        entry.expect("replay_buffer_class", [None], f"left out; {_REASONS['replay_buffer_class']}")
    batch, (steps, updates) = entry.count("batch_size"), _burst(entry)
    return config | {
        "train_batch_size": batch,
        "training_intensity": plain(Fraction(batch * updates, steps)),
    }


def _hindsight(entry: Entry) -> Config:
    entry.expect(_GOALS + "goal_selection_strategy", ["future"], "it is always future here")
    entry.expect(_GOALS + "copy_info_dict", [False], "compute_reward gets an empty info here")
    entry.expect("n_steps", [1], "left out; HerReplayBuffer ignores it too")
    goals = entry.count(_GOALS + "n_sampled_goal")
    return {"hindsight": True, "hindsight_ratio": plain(goals / (goals + 1)), "n_step": 1}


def _burst(entry: Entry) -> tuple[int, int]:
    """It takes so many steps, over all envs, and then makes so many updates in a row."""
    match entry["train_freq"]:
        case [_, "episode"]:  # whose length is not known
            return 1, 1
        case [every, "step"] | every:
            steps = Entry({"train_freq": every}, {}).count("train_freq") * entry.count("n_envs")
    return steps, steps if entry.number("gradient_steps") < 0 else entry.count("gradient_steps")


def _dqn(entry: Entry) -> Config:
    entry.expect("tau", [1], "left out; the target network is copied whole here")
    first, last = (plain(entry.number(f"exploration_{end}_eps")) for end in ("initial", "final"))
    steps = round(entry.number("exploration_fraction") * entry.count("n_timesteps"))
    envs, (burst, _) = entry.count("n_envs"), _burst(entry)
    if (interval := max(entry.count("target_update_interval") // envs, 1) * envs) < burst:
        entry.note("target_update_interval", f"in effect {burst}, the steps between its updates")
    return entry.copied(grad_clip="max_grad_norm") | {
        "epsilon": [[0, first], [steps, last]] if steps else last,
        "target_network_update_freq": max(interval, burst),
        "double_q": False,
        "dueling": False,
    }


def _qrdqn(entry: Entry) -> Config:
    if "policy_kwargs.optimizer_class" not in entry:
        entry.notes.append("Adam's epsilon: it is 1e-8 here, and 0.01 / batch_size there")
    return _dqn(entry) | {"num_quantiles": entry.count("policy_kwargs.n_quantiles")}


def _sac(entry: Entry) -> Config:
    config = entry.copied(target_entropy="target_entropy")
    _, updates = _burst(entry)  # the interval is counted anew in each burst
    interval = updates / math.ceil(updates / entry.count("target_update_interval"))
    if interval > 1:
        entry.note("target_update_interval", "targets move at each update here, so tau is divided")
    config["tau"] = plain(entry.number("tau") / interval)
    if not str(alpha := entry["ent_coef"]).startswith("auto"):
        entry.note("ent_coef", "the temperature is always learned here, and starts at this")
        config["initial_alpha"] = entry.number("ent_coef")
    elif first := alpha.partition("_")[2]:
        config["initial_alpha"] = Entry({"ent_coef": first}, {}).number("ent_coef")
    return config


def _deterministic(entry: Entry) -> Config:
    """TD3 and DDPG, which do not explore there unless the entry gives a `noise_type`."""
    config = entry.copied(
        tau="tau", policy_delay="policy_delay", target_noise="target_policy_noise"
    )
    if config.get("target_noise"):
        config |= entry.copied(target_noise_clip="target_noise_clip")
    if (critics := "policy_kwargs.n_critics") in entry:
        entry.expect(critics, [1, 2], "there are two critics at most here")
        config["twin_q"] = entry.count(critics) > 1
    entry.expect("noise_type", ["normal", None], "the noise is Gaussian here, with that noise_std")
    return config | {"exploration_noise": entry.number("noise_std") if entry["noise_type"] else 0}


_OWN = {
    "ppo": _ppo,
    "ppo_lstm": _ppo_lstm,
    "dqn": _dqn,
    "qrdqn": _qrdqn,
    "sac": _sac,
    "td3": _deterministic,
    "ddpg": _deterministic,
}


def _normalisation(entry: Entry, on_policy: bool) -> Config:
    obs, reward = (
        key if key in entry else "normalize"
        for key in ("normalize.norm_obs", "normalize.norm_reward")
    )
    config = {"observation_filter": "MeanStdFilter"} if entry.switch(obs) else {}
    if entry.switch(reward) and not on_policy:
        entry.note(reward, "only on-policy algorithms scale rewards here")
    return config | ({"reward_scale": "auto"} if entry.switch(reward) and on_policy else {})


def _network(entry: Entry, algorithm: str) -> Config:
    policy = str(entry["policy"]).replace("Lstm", "")
    if policy not in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy"):
        entry.note("policy", "left out; see the setting encoder")
    if entry["policy_kwargs.net_arch"] is not None:
        return _net_arch(entry, "policy_kwargs.net_arch")
    if policy == "CnnPolicy":
        sizes = _LAYERS_AFTER_CNN.get(algorithm, [])
    else:
        sizes = _LAYERS.get(algorithm, [64, 64])
    return network_settings(entry, [Layers(sizes, _ACTIVATION)])


def _net_arch(entry: Entry, key: str) -> Config:
    match entry[key]:
        case [*shared, dict(own)]:  # as before Stable-Baselines3 1.8
            pass
        case dict(own):
            shared = []
        case _:
            return network_settings(entry, [Layers(entry.sizes(key), _ACTIVATION)])
    actor, critic = (
        Entry({key: sizes}, {}).sizes(key)
        for sizes in (own.get("pi"), own.get("vf", own.get("qf")))
    )
    config = network_settings(
        entry, [Layers(shared + actor, _ACTIVATION)], [Layers(shared + critic, _ACTIVATION)]
    )
    if shared and (actor or critic):
        entry.note(key, "all hidden layers are shared here or none, so the critic has its own")
    elif shared:
        config["vf_share_layers"] = True
    return config
