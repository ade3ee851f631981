"""What the video model is made of."""
