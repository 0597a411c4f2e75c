"""`tailrace stress`: how much load a server takes, and whether it stays right under it."""
