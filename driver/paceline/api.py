"""Where each name that `paceline` exports comes from."""

from paceline.inference import TrainedPolicy as TrainedPolicy
from paceline.inference import load_policy as load_policy
from paceline.inference import make_env as make_env
from paceline.launchers.ray_cluster import private_ray as private_ray
from paceline.recording import read_progress as read_progress
from paceline.recording import read_transitions as read_transitions
from paceline.training import Result as Result
from paceline.training import resume as resume
from paceline.training import train as train
from paceline_core.errors import InputError as InputError
from paceline_core.errors import RunError as RunError
