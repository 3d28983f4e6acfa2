"""Methods that start from a clone of the better episodes, and move it as far as is safe."""
