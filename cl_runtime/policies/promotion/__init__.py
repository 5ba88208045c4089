"""The promotion gate: which version is champion, and how a challenger replaces it."""
