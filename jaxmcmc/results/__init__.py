"""What runs return: results, their problems and summaries, and their files."""
