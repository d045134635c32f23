"""Reading users' files in any supported encoding, and writing files atomically."""
