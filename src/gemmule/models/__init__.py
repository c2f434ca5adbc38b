"""The mathematics of each network, written once against `Ops`."""
