"""A plan in plain words."""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction

from rich.filesize import decimal

from paceline.planning.agents import listed
from paceline.planning.plan import Plan
from paceline_core.policy.spec import BUILT_IN_ENCODERS
from paceline_core.settings.agents import RANDOM
from paceline_core.settings.algorithms.variants import is_atari
from paceline_core.spaces.agents import Agents
from paceline_core.spaces.codec import SpaceCodec
from paceline_core.spaces.leaves import MultiDiscrete


def explain_plan(plan: Plan) -> Iterator[str]:
    """The paragraphs that `paceline plan` prints."""
    settings = plan.settings
    if plan.agents:
        yield from _explain_agents(plan, plan.agents)
    yield from _explain_dataset(plan) if settings.dataset else _explain_sampling(plan)
    if not plan.awaits_spaces:
        yield from _for_policies(plan, lambda own: filter(None, [" ".join(_explain_inputs(own))]))
    yield _explain_end(plan)
    if untrained := plan.why_no_update:
        yield untrained
    if interval := settings.evaluation_interval:
        yield f"Every {_count(interval, settings.axis.unit)} {_explain_evaluation(plan)}."
    shards, size = _count(settings.shards.num_replay_shards, "shard"), decimal(plan.replay_bytes)
    if plan.awaits_spaces:
        yield "The size of replay, and what else depends on the spaces, is checked once they come."
    elif settings.on_policy:
        yield f"Steps wait in {shards} until they are trained on: about {size} at a time."
    elif settings.dataset:
        yield f"Replay holds the whole dataset in {shards}: {size}."
    else:
        kept = _count(settings.replay.replay_capacity, "step")
        kept += " of each policy" * (len(plan.policies) > 1)
        yield f"Replay keeps the last {kept} in {shards}: {size} when full."


def summarise_agents(agents: Agents) -> str:
    """The line with which a multi-agent run starts."""
    each = [f"{name} ({_count(len(own.agents), 'agent')})" for name, own in agents.policies.items()]
    return f"Training {listed(each, 'policy')}. A step is one agent's action."


def _for_policies(plan: Plan, explain: Callable[[Plan], Iterable[str]]) -> Iterator[str]:
    """Each paragraph once. Of several policies, it says which it is for; common ones come last."""
    policies, lines = plan.policies, plan.lines_of_policies(explain)
    for line, names in sorted(lines.items(), key=lambda each: len(each[1]) == len(policies)):
        whose = "Each policy" if len(names) == len(policies) else listed(names, "Policy")
        yield f"{whose}: {line}" if len(policies) > 1 else line


def _explain_agents(plan: Plan, agents: Agents) -> Iterator[str]:
    how = "take turns" if agents.turn_based else "act at once"
    yield (
        f"The env has {_count(plan.agent_count, 'agent')}, which {how}. A step is one agent's "
        "action, and each agent's life is an episode of its own."
    )
    for name, spaces in agents.policies.items():
        yield (
            f"Policy {name} acts for {listed(spaces.agents)}. It sees "
            f"{_described(spaces.observation)}, and takes {_described(spaces.action)}."
        )
    if state := agents.critic_reads:
        yield f"The critic also reads {state}; a policy reads only its agent's observation."
    if teams := agents.teams:
        own = plan.settings.agents
        sides = listed([listed(team) if len(team) < 2 else f"({listed(team)})" for team in teams])
        yield (
            f"The sides of self-play are {sides}. In {1 - own.self_play_latest_ratio:.0%} of games "
            "one side, drawn at random, trains against a snapshot, whose steps do not count; in "
            "any others, all sides train. The pool keeps "
            f"{_count(own.self_play_pool_size, 'snapshot')}, "
            f"and gains one every {_count(own.self_play_interval_steps, 'step')}."
        )


def _described(codec: SpaceCodec) -> str:
    if codec.nesting is None:
        return f"a {next(iter(codec.leaves.values()))}"
    return listed([f"{name} as a {leaf}" for name, leaf in codec.leaves.items()])


def _explain_evaluation(plan: Plan) -> str:
    count, own = plan.settings.evaluation.evaluation_episodes, plan.settings.agents
    who = "the policies play" if len(plan.policies) > 1 else "the policy plays"
    played = _count(count, "greedy game" if plan.agents else "greedy episode")
    if own.self_play:
        opponent = "a random player" if own.self_play_opponent == RANDOM else own.self_play_opponent
        played += f" against {opponent}, from each side in turn"
    return f"{who} {played}, and the best is kept"


def _explain_dataset(plan: Plan) -> Iterator[str]:
    settings, steps = plan.settings, plan.dataset_steps
    size = f"{_count(steps, 'step')} in {_count(plan.dataset_episodes, 'episode')}"
    yield f"The dataset, {settings.dataset}, has {size}. No worker runs."
    yield from plan.dataset.notes if plan.dataset else ()
    if source := settings.origin.init_from:
        yield f"The networks start from those of {source}."
    rows, total = settings.pacing.update_rows, settings.total
    passes = f", so the run makes {total * rows / steps:,.1f} passes over it" if total else ""
    yield f"Each update draws {_count(rows, 'row')} from the dataset{passes}."
    if not settings.env.env:
        yield "Without an env, the policy is not evaluated."


def _explain_sampling(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    rollout, pacing = settings.rollout, settings.pacing
    per_round = "per round" + " and agent" * bool(plan.agents)
    natural = (
        f" One update of {_count(pacing.update_rows, 'row')} {per_round} would be the natural "
        f"intensity, {_number(settings.natural_intensity)}."
    )
    agents = f"{_count(plan.agent_count, 'agent')} x " * bool(plan.agents)
    if rollout.autoscales:
        most = _count(settings.useful_workers, "worker")
        yield f"The run starts with one worker, and has up to {most} while they make it faster."
    yield (
        f"A round is {_count(rollout.first_workers, 'worker')} x "
        f"{_count(rollout.num_envs_per_worker, 'env')} x {agents}"
        f"{_count(rollout.rollout_fragment_length, 'step')} = "
        f"{_count(plan.steps_per_round, 'step')}.{'' if settings.on_policy else natural}"
    )
    yield _explain_form(plan)
    if rollout.whole_episodes:
        yield "Each env goes on to the end of its episode, so rounds and totals may be larger."
    if source := settings.origin.init_from:
        yield f"The networks start from those of {source}."
    if sources := settings.replay.demonstrations:
        yield f"Replay starts with the steps of {', '.join(sources)}, which earn no updates."
    if warmup := pacing.warmup_steps:
        actions = "that policy's" if settings.origin.init_from else "random"
        actions += " actions" + " for each policy" * (len(plan.policies) > 1)
        yield f"Warm-up is {_count(warmup, 'step')} of {actions}, which earn no updates."
    if plan.agents:
        yield from _explain_shares(plan, plan.agents)
    explain = _explain_training_rounds if settings.on_policy else _explain_ratio
    yield from _for_policies(plan, explain)
    if settings.sequences:
        yield _explain_sequences(pacing.update_rows, *settings.sequences)


def _explain_shares(plan: Plan, agents: Agents) -> Iterator[str]:
    if len(agents.policies) == 1:
        yield "The intensity is held against the steps of all agents, since they share a policy."
        return
    yield (
        "The intensity is held for each policy, against its own agents' steps. The figures below "
        "are exact if all agents act equally often; where they take turns or leave, a policy's "
        "steps are about that many."
    )

    def share(own: Plan) -> Iterator[str]:
        steps, updates = own.total_steps_sampled, own.total_updates
        total = f", and about {steps:,} in all" if steps else ""
        total += f", for {_count(updates, 'update')}" if updates else ""
        yield f"Its share is about {_count(own.steps_per_round, 'step')} of a round{total}."

    yield from _for_policies(plan, share)


def _explain_form(plan: Plan) -> str:
    env, rollout = plan.settings.env, plan.settings.rollout
    count, wrappers = rollout.num_envs_per_worker, env.code_names[1:]
    if env.is_external:
        return (
            "Simulators connect to the workers, and the first one declares the spaces. A fragment "
            f"has up to {_count(rollout.steps_per_fragment, 'step')}, from whichever are ready."
        )
    if form := plan.vector_form:
        stepped = f"a vector env of {count:,}: {form.kind}, with {form.autoreset} autoreset"
    elif plan.agents:
        stepped = _count(count, f"{'AEC' if plan.agents.turn_based else 'parallel'} PettingZoo env")
    elif plan.env.is_vector_only:
        cause = "must pause" if rollout.whole_episodes else "must be reset with env_options"
        stepped = f"{_count(count, 'vector env')} of one, since each env {cause}"
    else:
        stepped = _count(count, "plain env")
    wrapped = f" From the inside out, the wrappers are {', '.join(wrappers)}." * bool(wrappers)
    return f"Each worker steps {stepped}.{wrapped}"


def _explain_inputs(plan: Plan) -> Iterator[str]:
    """How observations, actions and rewards are read, unless they are used as they come."""
    spec, settings = plan.policy_spec, plan.settings
    if is_atari(settings.env.env) and spec.images:
        yield "Atari frames are skipped, pooled and shrunk, as in the published results."
    reader = "your encoder" if spec.encoder not in BUILT_IN_ENCODERS else f"the {spec.encoder} one"
    codec = plan.spaces.observation
    for name, leaf in codec.leaves.items():
        if name not in spec.images and (codec.nesting or codec.choices or len(leaf.shape) > 1):
            how = ", one-hot" if name in codec.choices else ""
            yield f"{name} is a {leaf}, read as {_count(leaf.size, 'number')}{how}."
    for name, image in spec.images.items():
        shape = f"{image.height} x {image.width} with {_count(image.channels, 'channel')}"
        yield f"{name} is an image of {shape}; its network is {reader}."
        if name in spec.image_channels:
            axes = codec.leaves[name].shape
            yield f"Its shape, {axes}, is read with the channels {image.channels_at}."
    if spec.image_channels and settings.env.image_channels == "auto":
        yield "image_channels can say otherwise, and encoder=flat reads plain numbers."
    if filtered := spec.filtered_leaves:
        yield f"The filter standardises {', '.join(filtered)}."
    if spec.frame_stack > 1:
        yield f"The policy sees the last {spec.frame_stack:,} observations."
    if spec.recurrent:
        yield f"Its memory is {spec.recurrent.upper()}, with {_count(spec.recurrent_size, 'unit')}."
    for name, leaf in (action := plan.spaces.action).leaves.items():
        if action.nesting or isinstance(leaf, MultiDiscrete):  # in the order of a flat mask
            yield f"{name} is taken as a {leaf}."
    if source := plan.spaces.mask_source:
        yield f"Only actions that the action_mask of the env's {source} allows are taken."
    if plan.spaces.marks_lost_lives:
        yield "The loss takes a lost life for an episode's end; reports count whole games."
    if clip := settings.training.clip_rewards:
        yield f"The loss clips rewards to ±{clip:g}; reports keep the env's own."


def _explain_ratio(plan: Plan) -> Iterator[str]:
    intensity = plan.settings.intensity
    per_step, per_round = plan.updates_per_step, plan.updates_per_round
    if intensity is None or per_step is None or per_round is None:
        yield "The intensity is free: neither side waits for the other, and it is only measured."
        return
    each = plan.settings.lead_steps_per_worker
    lead, ahead = each or plan.settings.lead_steps, "ahead" + " for each worker" * bool(each)
    yield (
        f"At intensity {_number(intensity)}, a round earns {_count(per_round, 'update')}, "
        f"which is {_number(per_step)} per step.{_carried(per_round)} "
        + (f"Sampling may run {_count(lead, 'step')} {ahead}." if lead else "It runs in lockstep.")
    )


def _explain_sequences(rows: int, length: int, burn_in: int) -> str:
    count, rest = divmod(rows, length)
    shorter = f" and one of {rest:,}" if rest else ""
    before = f"after a burn-in of up to {_count(burn_in, 'step')}" if burn_in else "with no burn-in"
    return (
        f"An update trains on {_count(count, 'sequence')} of {_count(length, 'step')}{shorter}, "
        f"{before}."
    )


def _explain_training_rounds(plan: Plan) -> Iterator[str]:
    settings, steps = plan.settings, plan.settings.steps_per_training_round
    if not (steps and settings.intensity and plan.updates_per_step):
        return
    fragment, updates = settings.rollout.steps_per_fragment, steps * plan.updates_per_step
    yield (
        f"A training round takes {_count(steps // fragment, 'whole fragment')}, "
        f"{_count(steps, 'step')}. At intensity {_number(settings.intensity)}, which is the passes "
        f"over each step, it makes {_count(updates, 'update')} of "
        f"{_count(settings.pacing.update_rows, 'row')}.{_carried(updates)}"
    )
    if settings.intensity < 1:
        yield "At an intensity below 1, some steps are never trained on."
    if lag := settings.lag_bound:
        yield (
            f"Sampling may run {_count(settings.lead_steps, 'step')} ahead, and policy lag is at "
            f"most {_count(lag, 'training round')}."
        )
    else:
        yield "Sampling waits for training, so there is no policy lag."
    if (busy := plan.most_untrained_steps // fragment) < settings.rollout.worker_count:
        yield (
            f"Only {_count(busy, 'worker')} can sample at a time. To use them all, raise "
            "train_batch_size, or lower rollout_fragment_length or num_envs_per_worker."
        )


def _carried(updates: Fraction) -> str:
    return " What is left of an update carries over." if updates.denominator > 1 else ""


def _explain_end(plan: Plan) -> str:
    stop, ends = plan.settings.stop, []
    if plan.total_steps_sampled is not None:
        updates = plan.total_updates
        trained = "" if updates is None else f" and {_count(updates, 'update')}"
        about = "about " * bool(plan.agents)  # whose agents may take turns, or leave
        ends.append(f"after {about}{_count(plan.total_steps_sampled, 'step')}{trained}")
    elif plan.total_updates:
        ends.append(f"after {_count(plan.total_updates, 'update')}")
    if stop.stop_return is not None:
        window = _count(stop.metrics_num_episodes_for_smoothing, "episode")
        ends.append(f"when the mean return of {window} reaches {stop.stop_return:g}")
    if stop.max_time_s is not None:
        ends.append(f"after {stop.max_time_s:g} s")
    return f"The run ends {', or '.join(ends) or 'only when it is interrupted'}."


def _number(value: Fraction | int) -> str:
    return f"{value.numerator:,}" if value.denominator == 1 else f"{float(value):,.6g}"


def _count(value: Fraction | int, noun: str) -> str:
    return f"{_number(value)} {noun}{'' if value == 1 else 's'}"
