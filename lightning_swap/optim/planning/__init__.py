"""What is cut where: the layout, and what it needs to know about an optimizer."""
