"""Fault injection, and campaigns of it."""
