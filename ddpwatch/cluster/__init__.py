"""How the nodes of one job share their ranks' state and agree, through a c10d store."""
