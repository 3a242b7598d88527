"""The soak: random calls for as long as you like, with every result verified."""
