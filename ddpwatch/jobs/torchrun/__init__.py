"""`ddpwatch torchrun`: torch's own parser, rendezvous and agent, under our loop."""
