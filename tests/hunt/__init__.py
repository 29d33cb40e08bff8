"""Generates small distributed programs, runs them under ddpwatch, and looks for false kills."""
