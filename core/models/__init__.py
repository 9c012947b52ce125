"""Model specs, hooks around a model's blocks, and the compilation of those blocks."""
