"""Large files that are written once and used many times."""
