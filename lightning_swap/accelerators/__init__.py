"""Ascend NPU support."""
