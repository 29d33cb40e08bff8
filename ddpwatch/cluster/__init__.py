"""The exchange between the nodes of one job, over a c10d store."""
