"""Random columns in the form that `SequenceSampler` gives them, for tests of the learner alone."""

import numpy as np


def drawn_sequences(spec, draws, length, burn_in, n_step, seed=0):
    """About half of the draws have a second sequence, and some of those go round it again."""
    rng, cells = np.random.default_rng(seed), length + 2 * n_step
    frames, spaces = (spec.frame_stack,) * (spec.frame_stack > 1), spec.spaces
    columns = {}
    for name, kind in spaces.observation_layout.items():
        for prefix, steps in ("", cells), ("burn_in_", burn_in):
            shape = draws, steps, *(frames if name != "action_mask" else ()), *kind.shape
            values = rng.uniform(0, 255 if kind.dtype == "uint8" else 2, shape)
            columns[prefix + name] = values.astype("int8" if kind.dtype == "bool" else kind.dtype)
    action = spaces.action_leaf.uniform(rng, draws * length)
    if "action_mask" in columns:  # the first action, which is the one taken, is allowed
        columns["action_mask"] = columns["action_mask"].astype(bool)
        columns["action_mask"][:, :, 0], action[:] = True, spaces.action_leaf.start

    restart, places = np.full(draws, cells), np.arange(length)
    cell, next_cell = np.tile(places, (draws, 1)), np.tile(places + n_step, (draws, 1))
    for draw in np.flatnonzero(rng.random(draws) < 0.5) if length > 1 else []:
        first, episode = rng.integers(1, length), rng.integers(1, 2 * length)
        next_cell[draw], restart[draw] = np.minimum(next_cell[draw], first), first + 1
        step = (places[first:] - first) % episode
        cell[draw, first:] = restart[draw] + step
        next_cell[draw, first:] = restart[draw] + np.minimum(step + n_step, episode)
    return columns | {
        "restart": restart,
        "cell": cell,
        "next_cell": next_cell,
        "burn_in_steps": rng.integers(burn_in + 1, size=draws),
        "memory": rng.normal(size=(draws, spec.memory_size)).astype(np.float32),
        "action": action.reshape(draws, length, *action.shape[1:]),
        "reward": rng.normal(size=(draws, length)),
        "discount": rng.choice([0, 0.81, 0.9], (draws, length)),
        "weight": rng.random(draws),
    }
