"""The ways to divide a model's work among ranks: by samples, tokens, blocks, weights or rows."""
