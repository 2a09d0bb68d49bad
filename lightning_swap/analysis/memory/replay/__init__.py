"""Plays a recorded batch as a training loop would, under any strategy. Arithmetic, but for the optimizer's trace."""
