"""One model call on one rank, with every layer in its place. Both hosts run their models through it."""
