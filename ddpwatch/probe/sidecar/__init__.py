"""What a probe does on behalf of a sidecar."""
