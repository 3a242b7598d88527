"""`allreduce status`: looks into this user's running jobs, from outside."""
