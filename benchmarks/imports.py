"""Imports every entry of these RLlib or RL Zoo files, and counts those that then pass `plan`."""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

import paceline
from paceline.cli.importing.files import import_file
from paceline.planning.probing import Probe
from paceline.storage.config import read_foreign
from paceline.storage.config_text import to_yaml
from paceline.system.forks import prestarted_fork_server
from paceline_core.errors import InputError

OTHER_ALGORITHM = "is no algorithm that Paceline has"
NOT_INSTALLED = re.compile(r"No module named|cannot import|doesn't exist|neither defines")


def stand_in(entry: str, path: Path) -> str:
    """An env for each of the Zoo's entries that serve many."""
    usual = "Pendulum-v1" if path.stem in ("sac", "td3", "ddpg") else "CartPole-v1"
    return {"atari": "PongNoFrameskip-v4", "default": usual}.get(entry, "")


def probe_each_env_once() -> None:
    found, probe = {}, Probe.properties_of

    def cached(self, env, *others):
        if (key := repr(env)) not in found:
            found[key] = probe(self, env, *others)
        return found[key]

    Probe.properties_of = cached


def outcome(path: Path, entry: str, scratch: Path) -> tuple[str, str]:
    try:
        config = import_file(path, entry, None).config
    except InputError as error:
        return "other algorithm" if OTHER_ALGORITHM in str(error) else "not imported", str(error)
    scratch.write_text(to_yaml({"env": stand_in(entry, path)} | config, compact=True), "utf-8")
    try:
        paceline.plan(scratch)
    except InputError as error:
        return "not installed" if NOT_INSTALLED.search(str(error)) else "refused", str(error)
    return "passes", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    files, counts = parser.parse_args().files, Counter()
    probe_each_env_once()
    with tempfile.TemporaryDirectory() as scratch, prestarted_fork_server():
        for path in files:
            for entry in read_foreign(path)[0]:
                kind, reason = outcome(path, entry, Path(scratch, "config.yaml"))
                counts[kind] += 1
                print(kind, path.name, entry, " ".join(reason.split())[:300], sep=" | ", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
