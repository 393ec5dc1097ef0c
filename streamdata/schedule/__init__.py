"""Which samples a rank loads at each step. Nothing here loads a sample."""
