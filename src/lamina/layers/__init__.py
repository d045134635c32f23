"""The parts that model families share. Each reads its own weights and counts its own bytes and FLOPs."""
