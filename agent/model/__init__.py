"""Frozen data and errors: the words that every other layer speaks."""
