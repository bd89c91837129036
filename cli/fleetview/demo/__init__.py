"""The simulated fleet of `fleetview demo`."""
