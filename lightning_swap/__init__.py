"""Train the model that does not fit, with one changed line and the same bits."""
