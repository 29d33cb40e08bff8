"""`ddpwatch doctor`: checks of the machine, and a stress test of its GPUs."""
