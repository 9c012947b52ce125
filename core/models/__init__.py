"""Model specs, and hooks around a model's blocks."""
