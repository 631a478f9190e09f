"""Rows in torch tensors on a device: a table of them, or a mirror of a served one.

It imports torch, so nothing imports it until a handle has `resident=True`.
"""
