"""DBCache and DBPrune, which skip blocks."""
