"""Checks of a job that goes on: its weights, their replicas, and its loss scaler."""
