"""optimum-habana's QUANT_CONFIG: measuring a model's ranges, and quantizing to fp8 by them."""
