"""One experiment of an RLlib file: its `env`, `run`, `stop` and `config`."""

import math
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from paceline.cli.importing.entry import Entry, flattened, plain
from paceline.cli.importing.envs import env_named, first_log_std
from paceline.cli.importing.networks import Layers, network_settings
from paceline.cli.importing.rllib_keys import (
    DEFAULTS,
    EXPLORATION,
    FIRST_LOG_STD,
    HEAD_ACTIVATION,
    NESTED,
    REASONS,
    REPLAY,
    SAME,
    usual_name,
)
from paceline_core.errors import InputError, fault
from paceline_core.settings.algorithms.variants import ALGORITHMS, is_atari

Config = dict[str, Any]

_OF_ALL_LEARNERS = "multiplied by num_learners, since here it is that of all together"


def translate(given: Mapping[Any, Any], algorithm: str) -> tuple[Config, list[str]]:
    """The settings, and notes on what differs. `given` has no `run` and no `grid_search`."""
    if not isinstance(inner := given.get("config") or {}, dict):
        raise InputError(fault("config", inner, "must be a mapping"))
    outer = {key: value for key, value in given.items() if key != "config"}
    flat = dict(flattened(inner | outer, NESTED))
    entry = Entry(flat, DEFAULTS[algorithm], {key: usual_name(key) for key in flat})
    for key in (key for key in outer if key in inner and inner[key] != outer[key]):
        entry.notes.append(fault(f"config.{key}", inner[key], f"left out for the outer {key}"))

    env, on_policy = env_named(entry, "env"), ALGORITHMS[algorithm].on_policy
    learners = _learners(entry, flat, on_policy)
    config: Config = {"algorithm": algorithm, **_env(entry, env), **_sampling(entry, on_policy)}
    if "num_learners" in learners and not config["num_workers"]:
        entry.note("num_workers", "one here, since several learners need processes of their own")
        config["num_workers"] = 1
    envs = max(config["num_workers"], 1) * config["num_envs_per_worker"]
    config |= entry.copied(gamma="gamma", grad_clip="grad_clip", seed="seed")
    if on_policy:
        config |= _on_policy(entry, algorithm, env)
        step_size = config["train_batch_size"]
    else:
        step_size = envs * config["rollout_fragment_length"]
        config |= _off_policy(entry, algorithm, env, step_size)
    config |= _iterations(entry, step_size) | learners
    entry.note_the_rest(SAME, REASONS)
    return config, entry.notes


def _env(entry: Entry, env: str) -> Config:
    config: Config = {"env": env}
    keywords = entry.mapping("env_config")
    if is_atari(env) and keywords.get("frameskip") == 1:
        del keywords["frameskip"]  # which tells RLlib to skip 4 frames itself, as Paceline does
    if is_atari(env):
        entry.note("env", "the encoder is nature here")
        keywords |= {"terminal_on_life_loss": True, **entry.copied(screen_size="model.dim")}
    if keywords:
        config["env_config"] = keywords
    if entry["horizon"] and entry.switch("soft_horizon"):
        entry.note("horizon", "left out; under soft_horizon it does not reset the env")
    elif entry["horizon"]:
        limit = {"max_episode_steps": entry.count("horizon")}
        config["env_wrappers"] = [{"gymnasium.wrappers:TimeLimit": limit}]
    if entry["clip_rewards"] is True and not is_atari(env):
        entry.note("clip_rewards", "rewards are clipped to ±1 here, not replaced by their sign")
    if entry["clip_rewards"] is not None:
        config |= entry.copied(clip_rewards="clip_rewards")
    if name := entry["observation_filter"]:
        config["observation_filter"] = str(name).removeprefix("Concurrent")
    return config


def _sampling(entry: Entry, on_policy: bool) -> Config:
    workers, envs = entry.count("num_workers", 0), entry.count("num_envs_per_worker")
    batch = entry.count("train_batch_size")
    if entry["rollout_fragment_length"] != "auto":
        length = entry.count("rollout_fragment_length")
    else:
        length = math.ceil(batch / (max(workers, 1) * envs)) if on_policy else _n_step(entry)
    return {
        "num_workers": workers,
        "num_envs_per_worker": envs,
        "rollout_fragment_length": length,
        **entry.copied(batch_mode="batch_mode"),
        "train_batch_size": batch,
    }


def _n_step(entry: Entry) -> int:
    """A pair is a range to draw from."""
    if isinstance(ends := entry["n_step"], list) and len(ends) == 2:
        return Entry({"n_step": ends[0]}, {}).count("n_step")
    return entry.count("n_step")


def _scheduled(entry: Entry, key: str) -> Any:
    """A schedule of its own overrules the constant. Its points count env steps, as ours do."""
    constant = entry[key]
    return entry[f"{key}_schedule"] or plain(constant)


def _on_policy(entry: Entry, algorithm: str, env: str) -> Config:
    batch = entry.count("train_batch_size")
    config: Config = {
        "training_intensity": entry.count("num_epochs"),
        "lr": _scheduled(entry, "lr"),
        "entropy_coeff": _scheduled(entry, "entropy_coeff"),
        # All but PPO have a factor of 0.5 in their value loss.
        "vf_loss_coeff": plain(entry.number("vf_loss_coeff") / (1 if algorithm == "ppo" else 2)),
    }
    if entry["minibatch_size"] not in (None, "auto"):
        config["minibatch_size"] = batch = min(entry.count("minibatch_size"), batch)
    if algorithm in ("a2c", "impala") and entry["grad_clip"] is not None:
        entry.note("grad_clip", "divided by the rows in an update, since the loss is a sum there")
        config["grad_clip"] = plain(entry.number("grad_clip") / batch)
    if algorithm in ("ppo", "a2c"):
        lambda_ = plain(entry.number("lambda_"))
        config["lambda_"] = lambda_ if entry.switch("use_gae") else 1
    else:
        config |= _vtrace(entry, algorithm)
    if algorithm == "ppo":
        config |= entry.copied(clip_param="clip_param", kl_coeff="kl_coeff", kl_target="kl_target")
        if not (entry.switch("use_kl_loss") and config["kl_coeff"]):
            config["kl_coeff"] = 0
            del config["kl_target"]
        caps = "left out; there it caps the squared error, and here how far a value moves"
        entry.expect("vf_clip_param", [None, math.inf], caps)
    config |= _actor_critic(entry, env)
    coupled = entry["grad_clip"] or config.keys() & {"vf_share_layers", "recurrent"}
    if not (coupled or is_atari(env)):  # Paceline refuses a setting that has no effect
        del config["vf_loss_coeff"]
        if "vf_loss_coeff" in entry:
            entry.note("vf_loss_coeff", "left out; it has no effect unless layers are shared")
    return config


def _vtrace(entry: Entry, algorithm: str) -> Config:
    same = ("vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold", "vtrace_drop_last_ts")
    config = entry.copied(**{key: key for key in same})
    if entry["batch_mode"] == "complete_episodes":
        config.pop("vtrace_drop_last_ts", None)
        entry.expect("vtrace_drop_last_ts", [False], "left out; an episode's last step is kept")
    entry.expect("lambda_", [1], "left out; V-trace does not read it there")
    if algorithm == "appo":  # whose target network follows after each batch there
        config |= entry.copied(
            clip_param="clip_param", target_network_update_freq="train_batch_size"
        )
    return config


def _actor_critic(entry: Entry, env: str) -> Config:
    config = network_settings(entry, [_layers(entry, "model", env)])
    if entry.switch("model.vf_share_layers") and config["hidden_sizes"]:
        config["vf_share_layers"] = True
    if is_atari(env):
        entry.expect("model.vf_share_layers", [True], "actor and critic share one encoder here")
    if entry.switch("model.use_lstm"):
        entry.note("model.use_lstm", "the LSTM comes before the hidden layers here, not after")
        config["recurrent"] = "lstm"
        config |= entry.copied(
            recurrent_size="model.lstm_cell_size", max_seq_len="model.max_seq_len"
        )
    if spread := first_log_std(entry, FIRST_LOG_STD, env):
        entry.expect("model.free_log_std", [True], "the spread does not depend on the state here")
    return config | spread


def _layers(entry: Entry, model: str, env: str) -> Layers:
    """For images, RLlib has convolutions in place of `fcnet_hiddens`."""
    first = [] if is_atari(env) else entry.sizes(f"{model}.fcnet_hiddens")
    activation = f"{model}.{'fcnet' if first else 'post_fcnet'}_activation"
    return Layers(first + entry.sizes(f"{model}.post_fcnet_hiddens"), activation)


def _off_policy(entry: Entry, algorithm: str, env: str, round_steps: int) -> Config:
    batch, apex = entry.count("train_batch_size"), algorithm.startswith("apex")
    intensity = _apex_intensity(entry) if apex else _intensity(entry, round_steps)
    config = {"training_intensity": plain(intensity), "n_step": _n_step(entry), **_replay(entry)}
    if isinstance(entry["n_step"], list):
        entry.note("n_step", "it is not drawn here, and keeps the lower end")

    steps = Fraction(entry.count("target_network_update_freq", 0))
    if apex:  # which counts the rows trained on, not env steps
        steps /= intensity
        config |= entry.copied(num_replay_shards="optimizer.num_replay_buffer_shards")
    elif steps:  # it is looked at once in a round
        steps = Fraction(math.ceil(steps / round_steps) * round_steps)
    if algorithm.endswith("dqn"):
        config["target_network_update_freq"] = max(1, round(steps))
        return config | _dqn(entry, env)
    config |= _sac(entry, env) if algorithm == "sac" else _ddpg(entry)
    updates = max(Fraction(1), steps * intensity / batch)  # between two moves of the targets
    delay = 1 if algorithm == "sac" else entry.count("policy_delay")
    config["tau"] = plain(min(1.0, entry.number("tau") * delay / updates))
    if delay != updates:
        entry.note("tau", "rescaled, since targets move with each update of the actor here")
    return config | _rates(entry)


def _rates(entry: Entry) -> Config:
    critic = plain(entry["critic_lr"])
    actor = plain(entry["actor_lr"]) or critic
    entry.expect("alpha_lr", [actor, None], "the temperature has the actor's rate here")
    return {"lr": actor} | ({} if critic == actor else {"critic_lr": critic})


def _apex_intensity(entry: Entry) -> Fraction:
    return Fraction(entry.count("training_intensity") if entry["training_intensity"] else 1)


def _intensity(entry: Entry, round_steps: int) -> Fraction:
    """The ratio that RLlib reaches. It counts one worker too many, and rounds to whole updates."""
    natural = Fraction(entry.count("train_batch_size"), round_steps)
    if not entry["training_intensity"]:
        return natural
    if (asked := Fraction(entry.number("training_intensity"))) <= 0:
        raise entry.fault("training_intensity", "must be greater than 0")
    workers = entry.count("num_workers", 0)
    updates = asked / natural * (workers + 1) / max(workers, 1)
    reached = natural * round(updates) if updates >= 1 else natural / round(1 / updates)
    if reached != asked:
        entry.note("training_intensity", f"RLlib reaches {plain(reached)}, which is held here")
    return reached


def _replay(entry: Entry) -> Config:
    config = entry.copied(
        replay_capacity=f"{REPLAY}.capacity",
        learning_starts="learning_starts",
        checkpoint_replay="store_buffer_in_checkpoints",
    )
    prioritized = "Prioritized" in str(entry[f"{REPLAY}.type"])
    if "prioritized_replay" in entry:
        prioritized = entry.switch("prioritized_replay")
    config["prioritized_replay"] = prioritized
    if not prioritized:
        entry.expect("worker_side_prioritization", [False], "left out; replay is not prioritized")
        return config
    config |= entry.copied(
        **{f"prioritized_replay_{name}": f"{REPLAY}.{name}" for name in ("alpha", "beta", "eps")}
    )
    if (steps := "prioritized_replay_beta_annealing_timesteps") in entry:
        first = config["prioritized_replay_beta"]
        last = plain(entry["final_prioritized_replay_beta"] or 0.4)
        config["prioritized_replay_beta"] = [[0, first], [entry.count(steps), last]]
    if entry.switch("worker_side_prioritization"):
        config["worker_side_prioritization"] = True
    return config


def _exploration_type(entry: Entry) -> str:
    return str(entry[f"{EXPLORATION}.type"]).rpartition(".")[2]


def _dqn(entry: Entry, env: str) -> Config:
    config = entry.copied(double_q="double_q", dueling="dueling")
    config["lr"] = _scheduled(entry, "lr")
    head = Layers(entry.sizes("hiddens"), HEAD_ACTIVATION)
    config |= network_settings(entry, [_layers(entry, "model", env), head])
    if (atoms := entry.count("num_atoms")) > 1:
        entry.note("num_atoms", "QR-DQN with as many quantiles stands in for C51")
        config["num_quantiles"] = atoms
    if (kind := _exploration_type(entry)) == "PerWorkerEpsilonGreedy":
        many = max(entry.count("num_workers", 0), entry.count("num_envs_per_worker")) > 1
        return config | {"epsilon": 0.4, "exploration_spread": 7 * many}
    if kind != "EpsilonGreedy":
        entry.note(f"{EXPLORATION}.type", "exploration is epsilon-greedy here")
    first, last = (entry.number(f"{EXPLORATION}.{end}_epsilon") for end in ("initial", "final"))
    start, steps = (entry.count(f"{EXPLORATION}.{n}_timesteps", 0) for n in ("warmup", "epsilon"))
    return config | {"epsilon": _ramp(start, steps, first, last), "exploration_spread": 0}


def _ramp(start: int, steps: int, first: float, last: float) -> Any:
    if first == last or not steps:
        return plain(last)
    return [[start, plain(first)], [start + steps, plain(last)]]


def _sac(entry: Entry, env: str) -> Config:
    config = entry.copied(initial_alpha="initial_alpha", target_entropy="target_entropy")
    actor, critic = ([_layers(entry, f"{name}_model_config", env)] for name in ("policy", "q"))
    return config | network_settings(entry, actor, critic)


def _ddpg(entry: Entry) -> Config:
    actor, critic = (
        [Layers(entry.sizes(f"{name}_hiddens"), f"{name}_hidden_activation")]
        for name in ("actor", "critic")
    )
    config = network_settings(entry, actor, critic)
    config |= entry.copied(twin_q="twin_q", policy_delay="policy_delay")
    config["target_noise"] = 0
    if entry.switch("smooth_target_policy") and entry["target_noise"]:
        config |= entry.copied(target_noise="target_noise", target_noise_clip="target_noise_clip")
    entry.expect("l2_reg", [0, None], "left out; there is no weight decay here")
    return config | _noise(entry)


def _noise(entry: Entry) -> Config:
    def number(name: str) -> float:
        return entry.number(f"{EXPLORATION}.{name}")

    if (kind := _exploration_type(entry)) == "GaussianNoise":
        std = number("stddev")
    elif kind == "OrnsteinUhlenbeckNoise":
        if not 0 < (theta := number("ou_theta")) < 2:
            raise entry.fault(f"{EXPLORATION}.ou_theta", "must be between 0 and 2")
        # The process's spread in the long run, times the width of [-1, 1].
        std = 2 * number("ou_base_scale") * number("ou_sigma") / math.sqrt(theta * (2 - theta))
        std = float(f"{std:.3g}")
        entry.note(f"{EXPLORATION}.type", "the noise is Gaussian here, with the same spread")
    else:
        entry.note(f"{EXPLORATION}.type", "Paceline's default Gaussian noise stands in")
        return {}
    start, steps = (entry.count(f"{EXPLORATION}.{n}_timesteps", 0) for n in ("random", "scale"))
    if start > entry.number("learning_starts"):
        entry.note(f"{EXPLORATION}.random_timesteps", "random actions end at learning_starts here")
    noise = _ramp(start, steps, std * number("initial_scale"), std * number("final_scale"))
    return {"exploration_noise": noise, "exploration_spread": 0}


def _iterations(entry: Entry, step_size: int) -> Config:
    """Stopping, evaluation and reports. `step_size` is the env steps of one `training_step`."""
    config = entry.copied(
        total_steps="stop.timesteps_total",
        stop_return="stop.episode_reward_mean",
        max_time_s="stop.time_total_s",
        metrics_num_episodes_for_smoothing="metrics_num_episodes_for_smoothing",
    )
    seconds, least = "min_time_s_per_iteration", "min_sample_timesteps_per_iteration"
    config |= entry.copied(**{key: key for key in (seconds, least) if entry.given(key)})

    def in_steps(key: str, instead: str) -> int | None:
        if entry[seconds] and not entry.given(least):
            entry.note(key, f"left out; an iteration lasts a time there, so give {instead}")
            return None
        rounds = math.ceil(entry.number(least) / step_size) if entry[least] else 1
        if entry[seconds]:
            entry.note(key, f"an iteration is taken as its fewest steps, {rounds * step_size:,}")
        return entry.count(key) * rounds * step_size

    if entry[key := "stop.training_iteration"] and (steps := in_steps(key, "total_steps")):
        total = entry.count("stop.timesteps_total") if config.get("total_steps") else steps
        config["total_steps"] = min(steps, total)
    interval = "evaluation_interval_steps"
    if entry[key := "evaluation_interval"] and (steps := in_steps(key, interval)):
        config[interval] = steps
        if (
            entry["evaluation_duration_unit"] in (None, "episodes")
            and entry["evaluation_duration"] != "auto"
        ):
            config["evaluation_episodes"] = entry.count("evaluation_duration")
        else:
            entry.note(
                "evaluation_duration", "left out; evaluation_episodes is a number of episodes"
            )
    return config | entry.copied(evaluation_env_config="evaluation_config.env_config")


def _learners(entry: Entry, given: Collection[str], on_policy: bool) -> Config:
    """Also makes the entry's batches those of all learners together, so call this first."""
    config: Config = {}
    keys = [key for key in ("num_gpus", "num_gpus_per_learner") if entry.given(key) is not None]
    if keys:
        config["device"] = "auto" if max(map(entry.number, keys)) else "cpu"
    learners = entry.count("num_learners", 0) if entry.given("num_learners") else 0
    if learners > 1:
        if "train_batch_size_per_learner" in given:
            entry.multiply("train_batch_size", learners, _OF_ALL_LEARNERS)
        if on_policy and entry["minibatch_size"] not in (None, "auto"):
            entry.multiply("minibatch_size", learners, _OF_ALL_LEARNERS)
    elif not learners and "num_gpus" in keys:  # the old API's GPUs share each batch, as ours do
        learners = math.ceil(entry.number("num_gpus"))
    return config | ({"num_learners": learners} if learners > 1 else {})
