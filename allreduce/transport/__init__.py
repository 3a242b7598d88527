"""Memory that every rank can address: `peer` on GPUs, `shared` on the CPU."""
