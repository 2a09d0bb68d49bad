"""Parameter counts, memory estimates and the search for settings. Needs torch alone."""
