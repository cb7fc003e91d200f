"""Training on sequences, against a memory that takes one step of one sequence at a time."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from paceline_core.data.fragment import Experience, Slices
from paceline_core.settings.resolve import resolve
from paceline_core.spaces.codec import Spaces
from paceline_learner.algorithms import build_algorithm
from paceline_learner.off_policy.sequences import make_sequence_batches, sequence_errors
from paceline_learner.training.batches import Batch
from parts.drawn_sequences import drawn_sequences

CPU = torch.device("cpu")
VECTOR, AXES, CHOICE = Box(0, 2, (3,)), Box(-2, 3, (2,)), Discrete(4, start=-1)
MASKED = Dict(room=Discrete(2), action_mask=Box(0, 1, (4,), np.int8))
IMAGE = Dict(place=VECTOR, screen=Box(0, 255, (5, 5, 1), np.uint8))
LENGTH, DRAWS, ROWS = 4, 3, 11  # so a batch's last draw is cut short
COPYING = {"target_network_update_freq": 2}


def build(algorithm, space, actions, **own):
    base = {"algorithm": algorithm, "env": "any", "hidden_sizes": [6], "recurrent_size": 5}
    settings = resolve(base | {"lr": 0.01} | own)
    return build_algorithm(
        settings.training, settings.policy_spec(Spaces.of(space, actions)), CPU, seed=0
    )


def slow_step(cell, x, state):
    """The equations of an LSTM or a GRU. Gives the output and the state."""
    h = state[: cell.hidden_size]
    new, old = cell.weight_ih_l0 @ x + cell.bias_ih_l0, cell.weight_hh_l0 @ h + cell.bias_hh_l0
    if isinstance(cell, torch.nn.LSTM):
        enter, stay, value, leave = (new + old).chunk(4)
        c = stay.sigmoid() * state[len(h) :] + enter.sigmoid() * value.tanh()
        return (h := leave.sigmoid() * c.tanh()), torch.cat([h, c])
    reset, stay, _ = (new + old).sigmoid().chunk(3)
    h = stay * h + (1 - stay) * (new.chunk(3)[2] + reset * old.chunk(3)[2]).tanh()
    return h, h


def slow_features(features, columns, obs):
    """In the place of `Features.forward`, for rows that are named by their draw and their cell."""

    def step(draw, prefix, place, state):
        leaves = {n: torch.tensor(columns[prefix + n][[draw], place]) for n in features._leaves}
        return slow_step(
            features.memory.cell, features.encoder(features._as_floats(leaves))[0], state
        )

    def row(draw, cell):
        state, first = torch.tensor(columns["memory"][draw]), 0
        for place in range(columns["burn_in_steps"][draw]):
            state = step(draw, "burn_in_", place, state)[1].detach()
        if cell >= columns["restart"][draw]:
            state, first = 0 * state, columns["restart"][draw]
        for place in range(first, cell + 1):
            out, state = step(draw, "", place, state)
        return out

    return torch.stack([row(*each) for each in obs["names"]])


def slow_batch(columns, update):
    rows = [(update * DRAWS + row // LENGTH, row % LENGTH) for row in range(ROWS)]

    def obs(key):
        names = [(draw, columns[key][draw, step]) for draw, step in rows]
        return {"names": names} | ({"action_mask": of("action_mask", names)} if masked else {})

    def of(name, places=rows):
        return torch.tensor(np.stack([columns[name][place] for place in places]))

    masked, weight = "action_mask" in columns, of("weight", [draw for draw, _ in rows]).float()
    reward, discount = of("reward").float(), of("discount").float()
    return Batch(obs("cell"), of("action"), reward, discount, obs("next_cell"), weight)


@pytest.mark.parametrize(
    ("algorithm", "space", "actions", "burn_in", "own"),
    [
        ("dqn", MASKED, CHOICE, 3, COPYING | {"recurrent": "lstm"}),
        ("dqn", VECTOR, CHOICE, 0, COPYING | {"recurrent": "gru", "num_quantiles": 3}),
        ("sac", VECTOR, AXES, 2, {"recurrent": "gru", "tau": 0.3}),
        ("sac", MASKED, CHOICE, 1, {"recurrent": "lstm", "tau": 0.3, "frame_stack": 2}),
        ("td3", IMAGE, AXES, 2, {"recurrent": "lstm", "tau": 0.3, "frame_stack": 2, "lr": 1e-4}),
    ],
)
def test_updates_equal_those_of_a_step_by_step_memory(algorithm, space, actions, burn_in, own):
    fast, slow = (build(algorithm, space, actions, **own) for _ in range(2))
    spec = fast.policy.spec
    columns = drawn_sequences(spec, 4 * DRAWS, LENGTH, burn_in, n_step=2)
    for features in slow.features, slow.target_features:
        features.forward = functools.partial(slow_features, features, columns)

    batches = make_sequence_batches(columns, ROWS, spec.spaces, CPU)
    assert len(batches) == 4
    for step, batch in enumerate(batches):
        wanted = slow.update(slow_batch(columns, step), step)
        torch.testing.assert_close(fast.update(batch, step), wanted, atol=1e-5, rtol=1e-4)
        for one, other in zip(fast.features.parameters(), slow.features.parameters(), strict=True):
            torch.testing.assert_close(one.grad, other.grad, atol=1e-5, rtol=1e-4)


def test_a_batch_has_ordinary_rows_and_uniform_replay_weighs_them_alike():
    spec = build("sac", IMAGE, AXES, recurrent="gru").policy.spec
    columns = drawn_sequences(spec, 2 * DRAWS, LENGTH, burn_in=1, n_step=3)
    del columns["weight"]
    _, batch = make_sequence_batches(columns, ROWS, spec.spaces, CPU)
    assert batch.weight.tolist() == [1] * ROWS
    for obs, key in (batch.obs, "cell"), (batch.next_obs, "next_cell"):
        screens = columns["obs/screen"][np.arange(2 * DRAWS)[:, None], columns[key]]
        np.testing.assert_equal(obs["obs/screen"].numpy(), np.concatenate(screens[DRAWS:])[:ROWS])


@pytest.mark.parametrize("length", [1, 4, 11, 20])
def test_a_draws_error_is_mostly_its_largest(length):
    errors = torch.rand(2, ROWS)
    wanted = [[0.9 * max(d) + 0.1 * sum(d) / len(d) for d in row.split(length)] for row in errors]
    torch.testing.assert_close(sequence_errors(errors, length), torch.tensor(wanted))
    assert sequence_errors(errors * torch.nan, length).isnan().all()  # which changes no priority


@pytest.mark.parametrize("recurrent", ["lstm", "gru"])
def test_a_worker_estimates_values_with_the_memory_of_each_observation(recurrent):
    policy = build("apex_dqn", VECTOR, CHOICE, recurrent=recurrent).policy
    lengths, obs = np.array([3, 1, 2]), torch.rand(9, 3)
    stored, values = [], []
    for episode in obs.split([*lengths + 1]):
        state = torch.randn(policy.spec.memory_size)
        for each in episode:
            stored.append(state.detach().numpy())
            out, state = slow_step(policy.features.memory.cell, each, state)
            values.append(policy.network(out[None]).max().item())
        stored.pop()  # no step is taken from a slice's last observation
    slices = Slices(*[0 * lengths] * 2, lengths, *[0 * lengths] * 3)
    steps = {"action": np.zeros(6, int), "memory": np.stack(stored)}
    sent = policy.with_values(Experience(slices, {"obs": obs.numpy()}, steps))
    assert sent.observations["value"] == pytest.approx(values, abs=1e-6)
