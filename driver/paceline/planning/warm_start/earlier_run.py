"""What a run has before its first step: an earlier run's networks, and demonstrations."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy

from paceline.planning.agents import listed
from paceline.planning.initial_replay import InitialReplay, read_demonstrations
from paceline.planning.own_code import build_on_cpu
from paceline.planning.plan import Plan
from paceline.planning.warm_start.heads import why_head_differs, with_head
from paceline.storage.checkpoints import holds_only_policy, read_checkpoint
from paceline.storage.run_directory import RunDirectory
from paceline_core.data.state import LEARNER_FILE, State, split_states, unpack
from paceline_core.errors import InputError, as_fault_of
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.algorithms.off_policy import SacSettings
from paceline_core.spaces.codec import MASK
from paceline_core.user_code import has_moved

_RETURN_SCALE = "return_scale"
_OF_THE_HEAD = ("dueling", "num_quantiles")
_SETTINGS = (
    *("hidden_sizes", "activation", "layer_norm"),
    *("encoder", "encoder_config", "frame_stack", "recurrent", "recurrent_size"),
)


@dataclass(frozen=True)
class Networks:
    """What `init_from` takes from an earlier run."""

    policy: bytes  # its weights, with the head of this run
    others: State  # the earlier algorithm's state; empty where there is a policy alone
    lacking: list[str]  # the networks that this run has to start anew
    sets_alpha: bool  # whether `initial_alpha` takes the place of a saved temperature


@dataclass(frozen=True)
class WarmStart:
    networks: Networks | None
    replay: InitialReplay


def read_warm_start(plan: Plan) -> WarmStart:
    """Reads `init_from` and `demonstrations`. Raises `InputError` if one does not fit the run."""
    return WarmStart(_read_networks(plan), InitialReplay(plan, read_demonstrations(plan)))


def warm_start_faults(plan: Plan) -> list[str]:
    """Those of one policy."""
    if plan.settings.training.why_incompatible(plan.spaces):
        return []
    faults: list[str] = []
    for read in (_read_networks, read_demonstrations):
        try:
            read(plan)
        except InputError as error:
            faults += error.faults
    return faults


def _read_networks(plan: Plan) -> Networks | None:
    if (source := plan.settings.origin.init_from) is None:
        return None
    with as_fault_of("init_from", source, "cannot be read"):
        return _fitting_networks(*_saved_state(Path(source).expanduser()), plan)


def _saved_state(source: Path) -> tuple[Path, dict[str, State]]:
    """The policies' file and each algorithm's state, of a run, a checkpoint or a policy alone."""
    if not source.exists():
        raise InputError("no such run directory, checkpoint or policy file")
    if source.suffix == ".onnx":
        raise InputError("an exported file cannot be trained on; name its run's directory")
    run = RunDirectory(source)
    policy = run.checkpoints.policy_path("latest" if run.holds_a_run else run.path)
    if source.is_file() or holds_only_policy(policy.parent):
        return policy, {}
    saved = unpack(read_checkpoint(policy.parent).files[LEARNER_FILE])
    return policy, {name: own["trainee"]["algorithm"] for name, own in split_states(saved).items()}


def _predecessor(earlier: Mapping[str, PolicySpec], plan: Plan) -> str:
    """The earlier policy of this one's name; or else that of all its agents, or the only one."""
    agents = set(plan.spaces.agents)
    serving = [n for n, spec in earlier.items() if agents and agents <= set(spec.spaces.agents)]
    if plan.policy in earlier:
        return plan.policy
    if len(found := serving or list(earlier)) == 1:
        return found[0]
    has = f"it has {listed(earlier, 'policy')}"
    if not agents:
        raise InputError(f"{has}, and a single-agent run can start only from a run with one")
    raise InputError(
        f"{has}, and none has this one's name or all of its agents; give policies the same groups, "
        "or the name of the one to start from"
    )


def _fitting_networks(policy: Path, states: Mapping[str, State], plan: Plan) -> Networks:
    """Loads them into this run's algorithm once, to find which fit and which are missing."""
    from paceline_core.policy.weights import read_policy, read_specs
    from paceline_learner.training.saving import as_arrays, inherit, networks_among

    training = plan.settings.training
    name = _predecessor(specs := read_specs(policy), plan)
    others, moved = states.get(name, {}), has_moved(specs[name].encoder, training.encoder)
    earlier = read_policy(policy, training.encoder if moved else None, name or None)
    if differences := list(_differences(earlier.spec, plan)):
        raise InputError(f"its policy does not fit this run: {'; '.join(differences)}")
    sets_alpha = False
    if (
        isinstance(training, SacSettings)
        and training.initial_alpha != type(training)().initial_alpha
    ):
        sets_alpha = others.pop("log_alpha", None) is not None
    weights = with_head(as_arrays(earlier.state_dict()), earlier.spec, plan.policy_spec)
    data = safetensors.numpy.save(weights)
    algorithm = build_on_cpu(plan, plan.settings.algorithm_class)
    others = networks_among(others, algorithm)
    if "critics" not in others:  # whose units it gives; new ones may be for other rewards
        others.pop(_RETURN_SCALE, None)
    lacking = [key for key in inherit(algorithm, data, others) if key != _RETURN_SCALE]
    return Networks(data, others, lacking, sets_alpha)


def _differences(earlier: PolicySpec, plan: Plan) -> Iterator[str]:
    wanted, spaces = plan.policy_spec, earlier.spaces
    if plan.env.masks_by_method:  # which no weight depends on
        spaces = spaces.given({MASK: None})
    if change := wanted.spaces.why_incompatible(spaces):
        yield f"its env has other spaces: {change}"
        if spaces.actions_inferred or wanted.spaces.actions_inferred:
            yield (
                "those of an .npz file were inferred from its values, so train on it with an env, "
                "or add action_low and action_high, or num_actions, to it"
            )
    if earlier.residual != wanted.residual:
        yield "only one of the two is flash_sac, whose networks have residual blocks"
        return
    if why := why_head_differs(earlier.head, wanted.head):
        yield why
        return
    if earlier.filtered != wanted.filtered:
        yield f"it has observation_filter={'MeanStdFilter' if earlier.filtered else 'NoFilter'}"
    for key in _SETTINGS + (_OF_THE_HEAD if earlier.head == wanted.head else ()):
        if key == "recurrent_size" and not earlier.recurrent:
            continue
        if (value := getattr(earlier, key)) != getattr(wanted, key):
            yield f"it has {key}={json.dumps(value)}"
    for name, image in earlier.images.items():
        if wanted.images.get(name, image).channels_at != image.channels_at:
            yield f"it reads {name} with image_channels={image.channels_at}"
