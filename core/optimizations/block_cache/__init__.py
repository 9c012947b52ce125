"""DBCache and DBPrune, which skip blocks.

In the host's process, a `Ledger` issues a `Ticket` for each model call. Wherever the model runs, a
cache evaluates the call by that ticket, and fills in its `Outcome`.
"""
