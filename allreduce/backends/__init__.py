"""The backends that can carry out a call, and the choice between them."""
