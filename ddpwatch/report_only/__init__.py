"""`ddpwatch.watch()`: a process that reports on the one that started it, and ends nothing."""
