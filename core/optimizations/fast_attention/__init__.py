"""Fast Attention, which has two methods.

`adaptive.py` makes long attention sparse. `windowed.py` is DiTFastAttn: a plan (`plan.py`, made by
`calibration.py`) becomes a schedule for each model call (`scheduling.py`), which
`cached_attention.py` carries out.
"""
