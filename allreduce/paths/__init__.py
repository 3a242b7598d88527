"""The ways a call can take, and the choice between them."""
