"""What a trained policy relies on: the measurements, their figures and the page."""
