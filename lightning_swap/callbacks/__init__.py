"""Lightning callbacks that log and print what the analysis finds."""
