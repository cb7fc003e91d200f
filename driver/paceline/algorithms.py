"""The classes to subclass for `algorithm: module:Class`. Importing this imports torch."""

from paceline_learner.algorithms.dqn import Dqn
from paceline_learner.algorithms.flash_sac import FlashSac
from paceline_learner.algorithms.impala import Impala
from paceline_learner.algorithms.offline.bc import Bc
from paceline_learner.algorithms.offline.iql import Iql
from paceline_learner.algorithms.offline.td3_bc import Td3Bc
from paceline_learner.algorithms.ppo import Ppo
from paceline_learner.algorithms.pqn import Pqn
from paceline_learner.algorithms.qr_dqn import QrDqn
from paceline_learner.algorithms.sac import Sac
from paceline_learner.algorithms.td3 import Td3

__all__ = ["Bc", "Dqn", "FlashSac", "Impala", "Iql", "Ppo", "Pqn", "QrDqn", "Sac", "Td3", "Td3Bc"]
