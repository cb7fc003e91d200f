"""Algorithms that leave a trace of each learner's state, for tests of real processes."""

import hashlib
import os
from pathlib import Path

from paceline.algorithms import Sac
from paceline_core.data.state import pack
from paceline_learner.training.saving import state_of


class Traced(Sac):
    """Adds a line to a file of its process for each update: its state, and then its rows."""

    def update(self, batch, step):
        update = super().update(batch, step)
        state = hashlib.sha256(pack(state_of(self))).hexdigest()
        with Path(self.config["folder"], str(os.getpid())).open("a") as file:
            print(state, len(batch.reward), file=file)
        return update


class FailsWithMoreRows(Sac):
    """Of 9 rows and two learners, the second has 5."""

    def critic_loss(self, q, target, weight):
        self.log("" if len(target) == 5 else "fine", 1)
        return super().critic_loss(q, target, weight)
