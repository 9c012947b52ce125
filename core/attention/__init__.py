"""Attention over a sequence that several ranks share, and attention that leaves work out."""
