"""A model's ledger: its entries, the state that they produce, and version lineage."""
