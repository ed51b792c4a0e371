"""What the ops of several wheels share."""
