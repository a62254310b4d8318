"""All that knows about ranks: who holds what, norms over them, DDP, and failing together."""
