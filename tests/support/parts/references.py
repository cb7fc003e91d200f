"""Slow, plain versions of what the product does quickly."""

import math

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from parts.collecting import action_for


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


def as_sequential(mlp, member=...):
    layers = []
    for weight, bias in zip(mlp.weights, mlp.biases, strict=True):
        layer = nn.Linear(*weight.shape[-2:])
        layer.load_state_dict({"weight": weight[member].T, "bias": bias[member][0]})
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def torch_distribution(out, discrete):
    if discrete:
        return Categorical(logits=out)
    mean, log_std = torch.tensor_split(out, 2, dim=-1)
    return Independent(Normal(mean, log_std.exp()), 1)


# The next three take one slice: L rewards, and the values of its L + 1 observations. They are the
# papers' forward sums, so they cannot share the mistakes of a recurrence.


def lambda_returns(rewards, values, terminated, gamma, lam):
    """The weighted mean of all n-step returns (Sutton and Barto, equation 12.3)."""
    values, returns = [*values[:-1], 0 if terminated else values[-1]], []
    for t in range(len(rewards)):
        most = len(rewards) - t
        returns.append(0)
        for n in range(1, most + 1):
            n_step = sum(gamma**k * rewards[t + k] for k in range(n)) + gamma**n * values[t + n]
            returns[-1] += lam ** (n - 1) * (1 if n == most else 1 - lam) * n_step
    return returns


def slow_gae(rewards, values, terminated, gamma, lam):
    """Schulman et al. 2016, equation 16."""
    values = [*values[:-1], 0 if terminated else values[-1]]
    errors = [reward + gamma * values[t + 1] - values[t] for t, reward in enumerate(rewards)]
    return [
        sum((gamma * lam) ** ahead * error for ahead, error in enumerate(errors[t:]))
        for t in range(len(rewards))
    ]


def slow_vtrace(rewards, values, terminated, gamma, lam, ratios, rho_clip):
    """Espeholt et al. 2018, equation 1 with remark 2: targets, and advantages.

    An advantage is the same sum, given its own action: that step has no importance weight.
    """
    values, steps = [*values[:-1], 0 if terminated else values[-1]], range(len(rewards))
    errors = [rewards[t] + gamma * values[t + 1] - values[t] for t in steps]

    def total(s, weights):
        traces = [lam * min(1, weight) for weight in weights]
        return sum(
            gamma ** (t - s) * math.prod(traces[s:t]) * min(rho_clip, weights[t]) * errors[t]
            for t in steps[s:]
        )

    targets = [values[s] + total(s, ratios) for s in steps]
    return targets, [total(s, [*ratios[:s], 1, *ratios[s + 1 :]]) for s in steps]
