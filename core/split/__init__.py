"""The splits that need no record, and the proof that chooses among all three."""
