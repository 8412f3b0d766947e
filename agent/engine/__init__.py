"""One pass over the node, with its lock and stored state."""
