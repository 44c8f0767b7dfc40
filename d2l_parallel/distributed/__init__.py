"""Ranks from a cell, and tensors spread over them."""
