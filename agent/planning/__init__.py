"""Pure functions from a profile and the facts of a node to the steps between them."""
