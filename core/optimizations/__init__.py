"""The caches, the faster attentions, chunks and compilation."""
