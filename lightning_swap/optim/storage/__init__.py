"""Where state rests between steps, and how it travels to the device and back."""
