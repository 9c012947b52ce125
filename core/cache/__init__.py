"""When to skip blocks, and what stands in for them."""
