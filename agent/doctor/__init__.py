"""`agent doctor`: why sharing does not work on a node, and what to do about it. It changes nothing."""
