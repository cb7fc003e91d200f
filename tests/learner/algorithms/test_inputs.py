"""Stacks, memory, masks and clipping give the learner just what a slow reference gives."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from hypothesis import strategies as st
from torch.distributions import Categorical

import paceline
from paceline_core.data.stacks import stacked_without_context
from paceline_core.policy.distributions import MultiCategorical
from paceline_core.policy.networks.layers import Memory
from paceline_core.policy.policy import Policy
from paceline_core.policy.spec import PolicySpec
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.algorithms.impala import Impala
from paceline_learner.algorithms.ppo import Ppo
from paceline_learner.algorithms.sac import Sac
from paceline_learner.off_policy.loop import make_batches
from paceline_learner.training.batches import Batch
from paceline_replay.server.store import NStep, Store
from parts.collecting import COUNTER_SCHEMA, COUNTER_SPACES, collect, layouts
from parts.references import counter_windows
from running import TINY, TINY_ROUNDS
from space_envs import sampler
from toy_envs import Offsets

CPU = torch.device("cpu")


def stack_at(obs, frames):
    """Of `Counter`, from its rules alone."""
    env, episode, step = obs
    return [[env, episode, max(0, step - back)] for back in reversed(range(frames))]


@layouts
def test_stacks_from_replay_and_in_rounds_are_the_last_frames(env, envs, length, lengths, data):
    frames, n, capacity = (data.draw(st.integers(*each)) for each in [(2, 4), (1, 5), (1, 30)])
    horizon = NStep(n, 0.9, frames)
    store = Store(COUNTER_SCHEMA, capacity, 1, horizon)
    context = resolve({**TINY, "n_step": n, "frame_stack": frames}).context_steps
    fragments = collect(env, envs, length, context, lengths=lengths)
    for experience in (next(fragments) for _ in range(8)):
        store.add(experience, horizon.windows(experience))
        stacks = stacked_without_context(experience, frames).observations["obs"].tolist()
        assert len(stacks) == experience.num_steps + len(experience.slices.length)
        assert stacks == [stack_at(stack[-1], frames) for stack in stacks]
    (batch,) = make_batches(store.transitions(store.places), len(store), COUNTER_SPACES, CPU)
    for obs, following in zip(batch.obs["obs"].int(), batch.next_obs["obs"], strict=True):
        index, episode, step = obs[-1].tolist()
        window = list(counter_windows(index, episode, lengths, np.inf, n, 0.9))[step]
        assert obs.tolist() == stack_at(window[:3], frames)
        assert following.tolist() == stack_at(window[5:8], frames)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_an_unroll_equals_one_cell_step_after_another(kind):
    generator = torch.Generator().manual_seed(0)
    memory, width = Memory(kind, 3, 4), 8 if kind == "lstm" else 4
    cell = torch.nn.LSTMCell(3, 4) if kind == "lstm" else torch.nn.GRUCell(3, 4)
    cell.load_state_dict({n.removesuffix("_l0"): w for n, w in memory.cell.state_dict().items()})
    x, states = torch.randn(9, 3, generator=generator), torch.randn(9, width, generator=generator)
    begins, slow = torch.tensor([1, 0, 0, 1, 1, 0, 0, 0, 1]).bool(), []
    for row in range(9):
        if begins[row]:
            state = states[row].chunk(2) if kind == "lstm" else states[row]
        state = cell(x[row], state)
        slow.append(state[0] if kind == "lstm" else state)
    torch.testing.assert_close(memory.unroll(x, states, begins), torch.stack(slow))


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
def test_the_learner_sees_the_memory_and_frames_that_the_worker_had(tmp_path, monkeypatch, mode):
    """Weights all but stand still, so any minibatch must give the worker's own distributions."""
    gaps, firsts, update = [], [], Ppo.update

    def comparing(self, batch, step):
        gaps.append((self.networks(batch.obs)[0] - batch.behaviour).abs().max().item())
        starts = batch.obs["obs"][:, -1, 2] == 0
        firsts.extend(zip(starts.tolist(), batch.obs["memory"].any(1).tolist(), strict=True))
        return update(self, batch, step)

    monkeypatch.setattr(Ppo, "update", comparing)
    own = {"recurrent": "lstm", "max_seq_len": 3, "frame_stack": 2, "batch_mode": mode, "lr": 1e-12}
    own |= {"num_workers": 0, "num_envs_per_worker": 2, "env_config": {"lengths": [7, 2, 5]}}
    paceline.train({**TINY_ROUNDS, **own, "total_steps": 80}, tmp_path)
    assert max(gaps) < 1e-8
    assert set(firsts) == {(True, False), (False, True)}  # it is cleared there, and only there


def test_several_choices_equal_torch_distributions():
    spaces = Spaces.of(Discrete(1), MultiDiscrete([2, 4, 3]))
    actions = Policy(PolicySpec(spaces=spaces, hidden_sizes=(), head="categorical")).actions
    old, new = torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(0))
    olds, news = ([Categorical(logits=p) for p in out.split([2, 4, 3], 1)] for out in (old, new))
    sample, fast = torch.tensor([[1, 3, 0]] * 5), MultiCategorical(actions.by_choice)
    log_prob = sum(each.log_prob(sample[:, choice]) for choice, each in enumerate(olds))
    torch.testing.assert_close(fast.log_prob(old, sample), log_prob)
    torch.testing.assert_close(fast.entropy(old), sum(each.entropy() for each in olds))
    kl = sum(map(torch.distributions.kl_divergence, olds, news))
    torch.testing.assert_close(fast.kl(old, new), kl)


@pytest.mark.parametrize(
    "own", [{"algorithm": "sac"}, {"dueling": False}, {"dueling": False, "double_q": False}]
)
def test_a_masked_action_feeds_no_target_and_no_entropy(own):
    spaces = Spaces.of(Box(0, 1, (2,)), Discrete(3)).given({"action_mask": None})
    settings = resolve({**TINY, "algorithm": "dqn", **own})
    obs = {"obs": torch.rand(4, 2), "action_mask": torch.tensor([[True, True, False]] * 4)}
    batch = Batch(obs, torch.tensor([0, 1, 0, 1]), *torch.ones(2, 4), obs, torch.ones(4))
    updates = []
    for lure in (0, 1000):
        algorithm = build_algorithm(settings.training, settings.policy_spec(spaces), CPU, 0)
        names = ["network", "target_network", "critics", "target_critics"]
        networks = {algorithm.policy.network, *(getattr(algorithm, name, None) for name in names)}
        for network in networks - {None}:
            network.biases[-1].data[..., 2] += lure
        updates.append(algorithm.update(batch, step=0))
    torch.testing.assert_close(*updates)


def test_every_distribution_of_an_on_policy_learner_is_masked(tmp_path, spy):
    """With equal weights, a ratio is 1 only if worker, learner and target network all mask."""
    ratios = spy(Impala, "policy_loss", lambda _, __, new, old, *rest: (new - old).detach().exp())
    olds = spy(Impala, "targets", lambda rows, *_: rows.old_log_prob.exp())
    own = {"algorithm": "appo", "env": "space_envs:Doors", "lr": 1e-12, "num_workers": 0}
    paceline.train({**TINY_ROUNDS, **own, "total_steps": 40}, tmp_path)
    assert torch.cat(ratios).tolist() == pytest.approx([1] * 80, abs=1e-5)
    assert torch.cat(olds).sub(0.5).abs().max() < 0.01  # two doors are open


def test_replay_gives_the_masks_of_both_ends_of_a_window(tmp_path, spy):
    batches = spy(Dqn, "update", lambda _, __, batch, ___: batch)
    own = {"algorithm": "dqn", "env": "space_envs:Doors", "env_config": {"mask_in": "obs"}}
    own |= {"n_step": 2, "frame_stack": 2, "num_workers": 0, "total_steps": 40}
    paceline.train({**TINY, **own}, tmp_path)
    assert len(batches) == 8
    for obs in (each for batch in batches for each in (batch.obs, batch.next_obs)):
        assert torch.equal(obs["action_mask"], obs["obs/action_mask"][:, -1].bool())


def test_a_workers_estimates_pass_over_masked_actions():
    choose = lambda obs: np.ones(1, int)  # noqa: E731
    experience = next(collect("toy_envs:Offsets", choose=choose))
    experience.observations["action_mask"] = np.tile([False, False, True], (5, 1))
    spaces = Spaces.of(Offsets.observation_space, Offsets.action_space).given({"action_mask": 0})
    policy = Policy(PolicySpec(spaces=spaces, hidden_sizes=(), head="q_values"))
    policy.network.biases[-1].data[:] = torch.tensor([9.0, 8.0, 7.0])
    assert policy.with_values(experience).observations["value"].tolist() == [7] * 5


def test_sac_aims_at_half_the_entropy_of_the_allowed_actions():
    spaces = Spaces.of(Box(0, 1, (2,)), Discrete(8)).given({"action_mask": None})
    settings = resolve({**TINY, "initial_alpha": np.e})
    sac = build_algorithm(settings.training, settings.policy_spec(spaces), CPU, 0)
    obs = {"obs": torch.rand(4, 2), "action_mask": torch.arange(8).expand(4, 8) < 2}
    figures = sac.update(
        Batch(obs, torch.zeros(4), *torch.ones(2, 4), obs, torch.ones(4)), 0
    ).figures
    assert figures["entropy"] - figures["alpha_loss"] == pytest.approx(np.log(2) / 2, abs=1e-5)


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3", "appo"])
def test_target_networks_follow_the_encoder(tmp_path, built, algorithm):
    copying = {"tau": 1} if algorithm in ("sac", "td3") else {"target_network_update_freq": 1}
    copying |= {"policy_delay": 1} if algorithm == "td3" else {}
    actions = Box(-1, 1, (1,)) if algorithm == "td3" else Discrete(2)
    own = {"algorithm": algorithm, "env": sampler(Box(0, 1, (1, 5, 5)), actions, []), **copying}
    base = TINY_ROUNDS if algorithm == "appo" else TINY
    paceline.train({**base, **own, "num_workers": 0, "total_steps": 16}, tmp_path)
    target, own = built[0].target_features.state_dict(), built[0].policy.features.state_dict()
    assert len(target) == 8
    torch.testing.assert_close(target, own, atol=1e-6, rtol=0)


def test_channels_first_and_last_give_the_same_features():
    frames, features = torch.randint(256, (4, 2, 3, 7, 9), dtype=torch.uint8), []
    for pixels in (frames, frames.movedim(2, -1).contiguous()):
        spaces = Spaces.of(Box(0, 255, pixels.shape[2:], np.uint8), Discrete(2))
        spec = resolve({**TINY, "frame_stack": 2}).policy_spec(spaces)
        features.append(Policy(spec, torch.Generator().manual_seed(0)).features({"obs": pixels}))
    torch.testing.assert_close(*features)


@pytest.mark.parametrize("base", [TINY, TINY_ROUNDS], ids=["replay", "rounds"])
def test_rewards_are_clipped_in_the_loss_alone(tmp_path, spy, base):
    drawn = spy(Sac, "update", lambda _, __, batch, ___: batch.reward)
    rounds = spy(Ppo, "targets", lambda _, __, trajectories: trajectories.reward)
    own = {"clip_rewards": 0.25, "record_transitions": True, "num_workers": 0, "total_steps": 80}
    summary = paceline.train({**base, **own}, tmp_path).summary
    assert torch.cat(drawn + rounds).unique().tolist() == pytest.approx([0.1, 0.2, 0.25])
    assert paceline.read_transitions(tmp_path)["reward"].max() == 0.5
    assert summary["episode_return_mean"] == pytest.approx((0.6 + 1.5) / 2)
