"""How the run is doing: status.json, `top`, /metrics and the closing summary."""
