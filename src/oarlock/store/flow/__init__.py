"""Flow control: lanes, limits, pauses and queue defaults."""
