"""How models share workers: admission, budgets, placement and cost."""
