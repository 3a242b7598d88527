"""The soak test: random collective calls for as long as you like, with every result verified."""
