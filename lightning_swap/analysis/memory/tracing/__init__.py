"""Runs one batch on fake tensors, and records when each tensor is made and freed."""
