"""Who the ranks are, how they agree, and how they notice a fault."""
