"""The seam: a record of where a model keeps its blocks, and wrapping them for one call."""
