"""Fast Attention, by windows or by adaptive sparsity."""
