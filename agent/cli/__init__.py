"""Commands, their wiring, and text from the JSON documents."""
