"""Processes, signals and directories. Nothing here knows of reinforcement learning."""
