"""What any trainer must do differently for a jitted model."""
