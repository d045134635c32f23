"""`lamina quantize`: rounds a model's weights with the help of a calibration text, and saves them."""
