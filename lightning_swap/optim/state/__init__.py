"""The state as others see it: `optimizer.state`, state dicts and snapshots."""
