"""Where each name that `paceline` exports comes from."""

from paceline.launchers.ray.cluster import private_ray as private_ray
from paceline.results.inference import TrainedPolicy as TrainedPolicy
from paceline.results.inference import load_policy as load_policy
from paceline.results.inference import make_env as make_env
from paceline.runtime.training import Result as Result
from paceline.runtime.training import resume as resume
from paceline.runtime.training import train as train
from paceline.storage.recording import read_progress as read_progress
from paceline.storage.recording import read_transitions as read_transitions
from paceline_core.errors import InputError as InputError
from paceline_core.errors import RunError as RunError
