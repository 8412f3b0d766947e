"""One pass over a node; the lock and the stored state."""
