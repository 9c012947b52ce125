"""The ways to do less work or cheaper work. Each is one `Technique`, and serves both hosts."""
