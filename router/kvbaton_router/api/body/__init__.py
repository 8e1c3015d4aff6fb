"""A request's body, from the socket to its validated fields."""
