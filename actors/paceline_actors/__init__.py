"""Rollout workers: step envs, act, cut fragments, evaluate."""
