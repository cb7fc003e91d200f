"""Which envs are Atari games, and the defaults that those have."""

import re

ATARI_DEFAULTS = {"frame_stack": 4, "clip_rewards": 1}


def is_atari(env: object) -> bool:
    return bool(re.fullmatch(r"ALE/\w+-v5|\w+NoFrameskip-v[04]|ale_py:[\w/]+-v\d", str(env)))
