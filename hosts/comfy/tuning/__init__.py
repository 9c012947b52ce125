"""The nodes that make runs of their own, to tune, calibrate and compare."""
