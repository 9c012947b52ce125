"""Auto Cache and Accelerate's cache, which skip whole model calls."""
