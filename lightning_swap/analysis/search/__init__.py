"""The search for settings that fit: a few traced steps, and a model of the rest."""
