"""What the name of an env says about it. No env is made, so a file's modules are never imported."""

import re

import gymnasium

from paceline.cli.importing.entry import Entry

# The module that registers these ids. The other libraries' scripts import it for their users.
_MODULES = {
    r"\w+Bullet\w*Env-v\d+": "pybullet_envs_gymnasium",
    r"\w+NoVel-v\d+": "rl_zoo3.import_envs",
    r"donkey-[\w-]+": "gym_donkeycar",
    r"(Fetch|HandReach|HandManipulate|PointMaze|AntMaze)\w*-v\d+": "gymnasium_robotics",
    r"Panda\w+-v\d+": "panda_gym",
    r"(parking|highway)-[\w-]+": "highway_env",
}
_BOX_ACTIONS = re.compile(
    r"(\w+:)?(\w+Continuous|\w+Bullet|Pendulum|BipedalWalker|CarRacing|Ant|HalfCheetah|Hopper"
    r"|Humanoid|Inverted\w*Pendulum|Pusher|Reacher|Swimmer|Walker2d)"
    r"(Env|Hardcore|Standup|NoVel)?-v\d+"
)
_CHOICES = re.compile(
    r"(Acrobot|CartPole|FrozenLake(8x8)?|LunarLander|MountainCar|Taxi|MiniGrid-.*|ALE/\w+"
    r"|\w+NoFrameskip)-v\d+"
)


def env_named(entry: Entry, key: str) -> str:
    """Paceline's name for a gymnasium id, or for a class with a dotted path."""
    if not (isinstance(name := entry[key], str) and name):
        raise entry.fault(key, "must be the name of an env")
    if re.fullmatch(r"\w+(\.\w+)+", name):
        return code_name(name)
    if newer := _successor(name):
        entry.note(key, f"gymnasium no longer has it; {newer} stands in, and may score differently")
        return newer
    module = next((module for ids, module in _MODULES.items() if re.fullmatch(ids, name)), None)
    return f"{module}:{name}" if module else name


def code_name(path: str) -> str:
    """`package.module.Class` as `package.module:Class`."""
    return path if ":" in path else ":".join(path.rsplit(".", 1))


def has_box_actions(env: str | None) -> bool | None:
    """None if the name does not tell."""
    if _BOX_ACTIONS.fullmatch(env or ""):
        return True
    return False if _CHOICES.fullmatch(env or "") else None


def first_log_std(entry: Entry, key: str, env: str | None) -> dict[str, float]:
    """`log_std_init` is refused for Discrete actions, so it is written only where it is needed."""
    box, value = has_box_actions(env), entry.number(key)
    if box or (box is None and key in entry):
        return {"log_std_init": value}
    if box is None:
        entry.note(key, f"if the env's actions are a Box, add log_std_init: {value:g}")
    elif key in entry:
        entry.note(key, "left out; the env's actions are not a Box")
    return {}


def _successor(env_id: str) -> str | None:
    """The next version, for one that gymnasium has dropped or keeps only to raise an error."""
    if not (found := re.fullmatch(r"(\w+)-v(\d{1,9})", env_id)):
        return None
    versions = [
        spec.version
        for spec in gymnasium.registry.values()
        if (spec.namespace, spec.name) == (None, found[1]) and isinstance(spec.entry_point, str)
    ]
    nearest = min((v for v in versions if v is not None and v >= int(found[2])), default=None)
    return None if nearest in (None, int(found[2])) else f"{found[1]}-v{nearest}"
