"""How a fault is noticed, explained and raised on every rank."""
