"""Snapshots of the training state, inside a rank. docs/design.md explains the scheme."""
