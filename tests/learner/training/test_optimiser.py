"""The optimiser against torch's own."""

import torch

from paceline_learner.training.optimiser import Optimiser


def test_the_optimiser_equals_torchs_adam_with_clipping_mixed_dtypes_and_two_rates():
    def start():
        dtypes = [torch.float32, torch.float64, torch.float32]
        return [
            torch.linspace(-1, 2, 6, dtype=each).view(2, 3).T.requires_grad_() for each in dtypes
        ]

    def loss(weights, step):
        return sum((each**4).sum() for each in weights[: 2 + step % 2]) / (1 + step) ** 3

    ours, theirs = start(), start()
    optimiser = Optimiser(
        ours, torch.tensor(0.1), grad_clip=2, other_rates={ours[2]: torch.tensor(0.3)}
    )
    reference = torch.optim.Adam([{"params": theirs[:2]}, {"params": theirs[2], "lr": 0.3}], 0.1)
    for step in range(8):
        optimiser.minimise(loss(ours, step))
        reference.zero_grad()
        loss(theirs, step).backward()
        torch.nn.utils.clip_grad_norm_(theirs, 2)
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
