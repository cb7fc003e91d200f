"""Protobuf package `paceline.v1`."""
