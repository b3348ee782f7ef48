"""What can be proved about a density from its trace alone, whatever the data."""
