"""Trains Stable-Baselines3's SAC until it is killed. Runs in an environment of its own.

Usage: sb3_sac.py CASE_JSON. Prints the count of updates and the time, as JSON lines.
"""

import json
import sys
import time

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback


class PrintProgress(BaseCallback):
    def _on_rollout_start(self) -> None:
        print(
            json.dumps({"updates": self.model._n_updates, "wall_s": time.monotonic()}), flush=True
        )

    def _on_step(self) -> bool:
        return True


def main() -> None:
    case = json.loads(sys.argv[1])
    torch.set_num_threads(case["num_threads"])
    torch.set_flush_denormal(True)  # as Paceline's learner does
    model = SAC(
        "MlpPolicy",
        case["env"],
        learning_starts=case["learning_starts"],
        batch_size=case["train_batch_size"],
        train_freq=case["rollout_fragment_length"],
        gradient_steps=case["rollout_fragment_length"],
        policy_kwargs={"net_arch": case["hidden_sizes"]},
        device=case["device"],
        seed=case["seed"],
    )
    model.learn(10**9, PrintProgress())


if __name__ == "__main__":
    main()
