"""Models, data and presets to try `lightning-swap` on. Run them from the folder above this one."""
