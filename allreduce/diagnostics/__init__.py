"""Tools that check a machine: the doctor, the soak and the tuner."""
