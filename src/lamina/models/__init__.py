"""One definition per family. A definition calls ops, and never mentions a device or a mode."""
