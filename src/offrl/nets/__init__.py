"""The parts that networks are built from. All take a leading batch axis."""
