"""The communicator: one rank, the plans of its calls, and the executor that runs them."""
