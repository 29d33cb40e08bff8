"""Writes snapshots, and finds and fetches them again."""
