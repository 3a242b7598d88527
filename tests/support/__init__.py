"""What the tests share: real jobs, guarded arrays, and an independent reference."""
