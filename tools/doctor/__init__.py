"""`blockstride doctor`: what this machine has, and whether ranks work on it."""
