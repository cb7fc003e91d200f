"""Writes settings.md from the settings' own classes. `make docs` runs it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from paceline.cli.explain import describe_settings
from paceline_core.settings.algorithms.variants import ALGORITHMS, Variant
from paceline_core.settings.resolved import groups_of

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

<!-- `make docs` writes this page from the settings' docstrings. -->

Defaults are in parentheses. `paceline settings ALGORITHM` prints the settings of one algorithm, and
[Configure and start a run](running.md) shows how to give them.
"""
TITLES = {
    "env": "The algorithm and the env",
    "agents": "Several agents",
    "stop": "Stopping",
    "pacing": "Training intensity",
    "rollout": "Workers",
    "shards": "Replay",
    "replay": "Replay",
    "priorities": "Replay",
    "training": "Networks and losses",
    "origin": "Networks and losses",
    "evaluation": "Evaluation",
    "observers": "Recording and callbacks",
    "compute": "Seed and device",
    "recovery": "Checkpoints and failures",
    "tls": "TLS",
    "launch": "Ray",
    "report": "Reports and metrics",
}


def family_of(kind: Variant) -> str:
    return "offline" if kind.offline else "on-policy" if kind.on_policy else "off-policy"


def named(algorithms: Iterable[str]) -> str:
    """As few words as name just these."""
    rest, words = list(algorithms), []
    if len(rest) == len(ALGORITHMS):
        return "all"
    if len(others := ALGORITHMS.keys() - rest) == 1:
        return f"all but {others.pop()}"
    for word in ("off-policy", "on-policy", "offline"):
        family = [name for name, kind in ALGORITHMS.items() if family_of(kind) == word]
        if set(family) <= set(rest):
            words, rest = [*words, word], [name for name in rest if name not in family]
    return ", ".join(words + rest)


def entry(key: str, meaning: str, defaults: dict[str, list[str]]) -> str:
    """`defaults` has the algorithms of each."""
    (usual, _), *others = sorted(defaults.items(), key=lambda item: -len(item[1]))
    shown = [usual if usual == "required" else f"`{usual}`"]
    shown += [f"`{default}` for {named(names)}" for default, names in others]
    return f"- **`{key}`** ({'; '.join(shown)}): {meaning}"


def lines() -> Iterator[str]:
    sections = {title: defaultdict(lambda: defaultdict(list)) for title in TITLES.values()}
    for algorithm in ALGORITHMS:
        groups = groups_of(algorithm).items()
        group_of = {key: name for name, group in groups for key in group.model_fields}
        for key, default, meaning in describe_settings(algorithm):
            sections[TITLES[group_of.get(key, "env")]][key, meaning][default].append(algorithm)
    yield INTRODUCTION
    for title, settings in sections.items():
        by_algorithms = defaultdict(list, all=[])
        for (key, meaning), defaults in settings.items():
            takers = [name for name in ALGORITHMS if any(name in own for own in defaults.values())]
            by_algorithms[named(takers)].append(entry(key, meaning, defaults))
        yield f"## {title}\n"
        for algorithms, entries in by_algorithms.items():
            if algorithms != "all":
                yield f"### For {algorithms}\n"
            if entries:
                yield from (*entries, "")


def page() -> str:
    return "\n".join(lines())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
