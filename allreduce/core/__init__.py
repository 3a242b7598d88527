"""What both kinds of pipeline are made of: a rank, its plans, and its calls."""
