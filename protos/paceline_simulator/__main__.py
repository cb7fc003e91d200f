"""`python -m paceline_simulator CartPole-v1 runs/first`: serves a gymnasium env to a run."""

import argparse
import sys

import gymnasium

from paceline_simulator import Refused, serve


def main() -> None:
    parser = argparse.ArgumentParser("python -m paceline_simulator")
    parser.add_argument("env", help="a gymnasium id, or module:Id-v0")
    parser.add_argument("run", help="the run directory; or host:port, or several with commas")
    parser.add_argument("--seed", type=int, help="for the env's first reset")
    arguments = parser.parse_args()
    try:
        with gymnasium.make(arguments.env) as env:
            serve(env, arguments.run, seed=arguments.seed)
    except (Refused, OSError, ValueError, gymnasium.error.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
