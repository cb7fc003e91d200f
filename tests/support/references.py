"""Slow, plain versions of what the product does quickly."""

import numpy as np

from collecting import action_for


def counter_windows(env, episode, lengths, steps_taken, n, gamma):
    """The n-step rows of one episode of `Counter` that are complete after that many of its steps.

    Each is (obs, action, reward, next_obs, discount), from the env's rules alone.
    """
    length = lengths[(env + episode) % len(lengths)]
    for start in range(length):
        reward, discount, t = 0.0, 1.0, start
        while t < length and t - start < n:
            t += 1
            reward += discount * t / 10
            discount *= gamma
        if t == length and episode % 2 == 0:
            discount = 0.0
        if t <= steps_taken:
            obs = [env, episode, start]
            yield [*obs, action_for(np.array(obs)).item(), reward, env, episode, t, discount]


def as_table(rows):
    """Drawn rows in the form of `counter_windows`."""
    names = ["obs", "action", "reward", "next_obs", "discount"]
    return np.column_stack([rows[name] for name in names])


def chi_square_is_plausible(counts, probabilities):
    """False for one fair sample in a thousand, by Wilson and Hilferty's approximation."""
    expected, degrees = np.multiply(probabilities, sum(counts)), len(counts) - 1
    assert expected.min() >= 5
    spread = 2 / (9 * degrees)
    critical = degrees * (1 - spread + 3.09 * spread**0.5) ** 3
    return ((counts - expected) ** 2 / expected).sum() < critical
