"""`ddpwatch sidecar`: watching a trainer that another container starts."""
