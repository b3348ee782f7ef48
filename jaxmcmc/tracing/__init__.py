"""Users' functions as values: staging, batching and checking their traces."""
