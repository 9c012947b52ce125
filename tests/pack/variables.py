"""A pack's file of variables, which its patches read and set."""

count = 0
