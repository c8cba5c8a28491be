"""Which samples go into each batch: order, shuffling, ranks, token budgets and saved state."""
