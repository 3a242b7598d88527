"""Memory that every rank can address: `peer` or `pinned` for GPUs, `shared` on the CPU."""
